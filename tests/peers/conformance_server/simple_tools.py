"""Tools that request no input from the client."""

import asyncio

from content import AUDIO, IMAGE, build_embedded_resource, build_object_schema, build_text
from mcp import types
from mcp.server.subscriptions import InMemorySubscriptionBus, PromptsListChanged, ToolsListChanged
from registry import tool

changes = InMemorySubscriptionBus()


def register_constant_tool(name, description, result, schema=None):
    @tool(name, description, schema)
    async def run(_context, _params):
        return result


register_constant_tool("test_simple_text", "Returns text.", "This is a simple text response for testing.")
register_constant_tool("test_image_content", "Returns an image.", [IMAGE])
register_constant_tool("test_audio_content", "Returns a sound.", [AUDIO])
register_constant_tool(
    "test_embedded_resource",
    "Returns a resource.",
    [build_embedded_resource("test://embedded-resource", "Embedded text.")],
)
register_constant_tool(
    "test_multiple_content_types",
    "Returns text, an image and a resource.",
    [
        build_text("Three kinds:"),
        IMAGE,
        build_embedded_resource("test://mixed-content-resource", '{"value":123}', "application/json"),
    ],
)
register_constant_tool(
    "test_error_handling",
    "Always fails.",
    types.CallToolResult(content=[build_text("This tool always fails.")], is_error=True),
)
register_constant_tool(
    "test_mirrored_header",
    "Has an argument that is mirrored in a header.",
    "The header matched.",
    build_object_schema(region="string") | {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}},
)
register_constant_tool(
    "json_schema_2020_12_tool",
    "Has a schema whose keywords must all survive listing.",
    "The contact is valid.",
    {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {"address": {"$anchor": "addressDef", **build_object_schema(street="string", city="string")}},
        "properties": {
            **build_object_schema(name="string", phone="string", email="string")["properties"],
            "address": {"$ref": "#/$defs/address"},
            "contactMethod": {"type": "string", "enum": ["phone", "email"]},
        },
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    },
)


@tool("test_logging_tool", "Logs, if the request asked for logs.")
@tool("test_tool_with_logging", "Logs three messages.")
async def send_logs(context, _params):
    for message in ("Tool execution started", "Tool processing data", "Tool execution completed"):
        await context.session.send_log_message("info", message, related_request_id=context.request_id)
        await asyncio.sleep(0.02)
    return "Logged."


@tool("test_tool_with_progress", "Reports progress three times.")
async def report_progress(context, _params):
    for done in (0, 50, 100):
        await context.session.report_progress(done, 100)
        await asyncio.sleep(0.05)
    return "Finished."


@tool("test_reconnection", "Closes the stream, so that the result arrives on a resumed stream.")
async def close_stream(context, _params):
    if context.close_sse_stream:
        await context.close_sse_stream()
    await asyncio.sleep(0.1)
    return "Resumed."


@tool("test_trigger_tool_change", "Announces a change to the tools.")
async def announce_tools(_context, _params):
    await changes.publish(ToolsListChanged())
    return "Announced."


@tool("test_trigger_prompt_change", "Announces a change to the prompts.")
async def announce_prompts(_context, _params):
    await changes.publish(PromptsListChanged())
    return "Announced."
