"""The prompts that the suite requests, and completion of their arguments."""

from content import IMAGE, build_elicitation, build_embedded_resource, build_text
from input_request_tools import request_missing_input
from mcp import MCPError, types

INPUT_REQUIRED_PROMPT = "test_input_required_result_prompt"
# Maps each prompt name to its argument names and a function that builds its content from the values.
PROMPTS = {
    "test_simple_prompt": ([], lambda: [build_text("This is a simple prompt for testing.")]),
    "test_prompt_with_arguments": (["arg1", "arg2"], lambda one, two: [build_text(f"arg1='{one}', arg2='{two}'")]),
    "test_prompt_with_embedded_resource": (
        ["resourceUri"],
        lambda uri: [build_embedded_resource(uri, "Embedded."), build_text("Read it.")],
    ),
    "test_prompt_with_image": ([], lambda: [IMAGE, build_text("Describe the image.")]),
    INPUT_REQUIRED_PROMPT: ([], lambda: [build_text("Use the context that the user gave.")]),
}


async def list_prompts(_context, _params):
    return types.ListPromptsResult(
        prompts=[
            types.Prompt(
                name=name,
                description=name.replace("_", " "),
                arguments=[types.PromptArgument(name=argument, required=True) for argument in arguments],
            )
            for name, (arguments, _) in PROMPTS.items()
        ]
    )


async def get_prompt(_context, params):
    try:
        names, build_content = PROMPTS[params.name]
        values = [(params.arguments or {})[name] for name in names]
    except KeyError as missing:
        raise MCPError(types.INVALID_PARAMS, f"Unknown prompt or missing argument: {missing}") from None
    requests = {"user_context": build_elicitation("What context should the prompt use?", context="string")}
    if params.name == INPUT_REQUIRED_PROMPT and (input_required := request_missing_input(params, requests)):
        return input_required
    return types.GetPromptResult(messages=[{"role": "user", "content": block} for block in build_content(*values)])


async def complete_argument(_context, params):
    values = [word for word in ("paris", "park", "test") if word.startswith(params.argument.value)]
    return types.CompleteResult(completion=types.Completion(values=values, total=len(values), has_more=False))
