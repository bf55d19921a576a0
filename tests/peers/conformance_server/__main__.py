"""The server that the official conformance suite expects, on the Python SDK, for all revisions."""

import sys
import warnings
from pathlib import Path

import input_request_tools  # noqa: F401 (registers its tools)
import prompts
import registry
import resources
import simple_tools
from events import MemoryEventStore
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.request_state import RequestStateBoundary, RequestStateSecurity
from mcp.server.subscriptions import ListenHandler

sys.path.append(str(Path(__file__).parent.parent))
from serving import serve  # noqa: E402

# Logging, sampling and roots are deprecated, and the suite still tests them.
warnings.filterwarnings("ignore", message=".*deprecated")


async def acknowledge(_context, _params):
    return types.EmptyResult()


server = Server(
    "conformance",
    version="1",
    on_list_tools=registry.list_tools,
    on_call_tool=registry.call_tool,
    on_list_resources=resources.list_resources,
    on_list_resource_templates=resources.list_templates,
    on_read_resource=resources.read_resource,
    # No resource ever changes, so subscriptions are not stored.
    on_subscribe_resource=acknowledge,
    on_unsubscribe_resource=acknowledge,
    on_list_prompts=prompts.list_prompts,
    on_get_prompt=prompts.get_prompt,
    on_completion=prompts.complete_argument,
    on_set_logging_level=acknowledge,
    on_subscriptions_listen=ListenHandler(simple_tools.changes),
)
server.middleware.append(RequestStateBoundary(RequestStateSecurity.ephemeral(), default_audience=server.name))
serve(server.streamable_http_app(event_store=MemoryEventStore(), retry_interval=100))
