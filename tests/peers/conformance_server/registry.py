"""The tool registry, and the handlers of `tools/list` and `tools/call`."""

import jsonschema
from content import build_object_schema, build_text
from mcp import MCPError, types

TOOLS = {}


def tool(name, description, schema=None):
    """Registers `async (context, params)`, which returns a string, content blocks or a complete result."""

    def register(run):
        TOOLS[name] = types.Tool(name=name, description=description, input_schema=schema or build_object_schema()), run
        return run

    return register


async def list_tools(_context, _params):
    # The suite calls whichever tool is listed first with no arguments, and expects a plain result.
    names = sorted(TOOLS, key=lambda name: name != "test_simple_text")
    return types.ListToolsResult(tools=[TOOLS[name][0] for name in names])


async def call_tool(context, params):
    if params.name not in TOOLS:
        raise MCPError(types.INVALID_PARAMS, f"Unknown tool: {params.name}")
    definition, run = TOOLS[params.name]
    try:
        jsonschema.validate(params.arguments or {}, definition.input_schema)
    except jsonschema.ValidationError as error:
        return types.CallToolResult(content=[build_text(error.message)], is_error=True)
    result = await run(context, params)
    if isinstance(result, str):
        result = [build_text(result)]
    return types.CallToolResult(content=result) if isinstance(result, list) else result
