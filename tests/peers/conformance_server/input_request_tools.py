"""Tools that request client input, with a server request (session-based revisions) or `input_required` (stateless)."""

from content import ROOTS_REQUEST, build_elicitation, build_object_schema, build_sampling_request, build_text
from mcp import MCPError, types
from registry import tool

MISSING_CAPABILITY = -32021
NAME_REQUEST = build_elicitation("What is your name?", name="string")
CONFIRMATION_REQUEST = build_elicitation("Please confirm", ok="boolean")


@tool("test_sampling", "Asks the client's model.", build_object_schema(prompt="string"))
async def request_sampling(context, params):
    message = types.SamplingMessage(role="user", content=build_text(params.arguments["prompt"]))
    reply = await context.session.create_message([message], max_tokens=100, related_request_id=context.request_id)
    return f"LLM response: {reply.content.text}"


async def elicit_form(context, message, schema):
    reply = await context.session.elicit_form(message, schema, related_request_id=context.request_id)
    return f"User response: action={reply.action}, content={reply.content}"


@tool("test_elicitation", "Asks the user.", build_object_schema(message="string"))
async def elicit_account(context, params):
    return await elicit_form(
        context, params.arguments["message"], build_object_schema(username="string", email="string")
    )


@tool("test_elicitation_sep1034_defaults", "Asks the user, with a default of each type.")
async def elicit_defaults(context, _params):
    # The suite checks these exact values.
    properties = {
        "name": {"type": "string", "default": "John Doe"},
        "age": {"type": "integer", "default": 30},
        "score": {"type": "number", "default": 95.5},
        "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        "verified": {"type": "boolean", "default": True},
    }
    return await elicit_form(context, "Check the defaults", {"type": "object", "properties": properties})


@tool("test_elicitation_sep1330_enums", "Asks the user, with each form of choice.")
async def elicit_choices(context, _params):
    untitled = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]
    properties = {
        "untitledSingle": untitled,
        "titledSingle": {"type": "string", "oneOf": titled},
        "legacyEnum": {"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
        "untitledMulti": {"type": "array", "items": untitled},
        "titledMulti": {"type": "array", "items": {"anyOf": titled}},
    }
    return await elicit_form(context, "Choose", {"type": "object", "properties": properties})


def request_missing_input(params, requests, state=None):
    """Returns an `input_required` result, or None if `params` has `state` and a response to each of `requests`."""
    if requests.keys() <= (params.input_responses or {}).keys() and params.request_state == state:
        return None
    return types.InputRequiredResult(input_requests=requests, request_state=state)


def register_single_round_tool(name, requests, state=None):
    @tool(name, f"Needs {', '.join(requests)} from the client.")
    async def run(_context, params):
        if input_required := request_missing_input(params, requests, state):
            return input_required
        answers = (params.input_responses[key].model_dump_json(by_alias=True, exclude_none=True) for key in requests)
        return f"{'state-ok' if state else 'Received'}: {' '.join(answers)}"


register_single_round_tool("test_streaming_elicitation", {"user_name": NAME_REQUEST})
register_single_round_tool("test_input_required_result_elicitation", {"user_name": NAME_REQUEST})
register_single_round_tool(
    "test_input_required_result_sampling",
    {"capital_question": build_sampling_request("What is the capital of France?")},
)
register_single_round_tool("test_input_required_result_list_roots", {"client_roots": ROOTS_REQUEST})
register_single_round_tool("test_input_required_result_request_state", {"confirm": CONFIRMATION_REQUEST}, "asked")
register_single_round_tool("test_input_required_result_tampered_state", {"confirm": CONFIRMATION_REQUEST}, "asked")
register_single_round_tool(
    "test_input_required_result_multiple_inputs",
    {
        "user_name": NAME_REQUEST,
        "greeting": build_sampling_request("Generate a greeting"),
        "client_roots": ROOTS_REQUEST,
    },
    "asked",
)


@tool("test_input_required_result_multi_round", "Asks two questions, one after the other.")
async def request_input_twice(_context, params):
    if params.request_state != "second" and (
        input_required := request_missing_input(params, {"step1": NAME_REQUEST}, "first")
    ):
        return input_required
    return (
        request_missing_input(params, {"step2": build_elicitation("Which colour?", color="string")}, "second")
        or "Both answered."
    )


@tool("test_input_required_result_capabilities", "Asks only what the client says it can answer.")
async def request_declared_inputs(context, params):
    declared = context.session.client_capabilities
    possible = {"elicitation": NAME_REQUEST, "sampling": build_sampling_request("Generate a greeting")}
    requests = {name: request for name, request in possible.items() if getattr(declared, name) is not None}
    return request_missing_input(params, requests) or "Nothing more to ask."


@tool("test_missing_capability", "Refuses a client that cannot sample.")
async def require_sampling(context, _params):
    if context.session.client_capabilities.sampling is None:
        raise MCPError(MISSING_CAPABILITY, "This tool needs sampling", {"requiredCapabilities": {"sampling": {}}})
    return "The client can sample."
