"""Runs a plan from standard input on one session of the official Python SDK, 1.x or 2.x. See README.md."""

import asyncio
import json
import os
import ssl
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version

import mcp
from mcp import types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

IS_SDK_1 = version("mcp").startswith("1.")
MODES = {"legacy": "legacy", "auto": "auto", "modern": "2026-07-28"}
LIST_KEYS = {"list_tools": "tools", "list_resources": "resources", "list_prompts": "prompts"}

if IS_SDK_1:
    import httpx
else:
    import httpx2 as httpx


def to_json(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def describe_error(error):
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    rpc = getattr(error, "error", None)
    return {
        "code": getattr(rpc, "code", None),
        "message": getattr(rpc, "message", None) or str(error) or type(error).__name__,
        "data": getattr(rpc, "data", None),
        "http_status": getattr(getattr(error, "response", None), "status_code", None),
    }


def build_callbacks(plan, used_capabilities):
    async def handle_elicitation(_context, _params):
        used_capabilities.append("elicitation")
        return types.ElicitResult(action="accept", content={"name": "test"})

    async def handle_sampling(_context, _params):
        used_capabilities.append("sampling")
        content = types.TextContent(type="text", text="sampled text")
        return types.CreateMessageResult(role="assistant", model="test", content=content)

    handlers = {"elicitation": handle_elicitation, "sampling": handle_sampling}
    return {f"{name}_callback": handlers[name] for name in plan.get("capabilities", [])}


def create_http_client(plan):
    tls = ssl.create_default_context(cafile=plan.get("ca"))
    if plan.get("cert"):
        tls.load_cert_chain(plan["cert"], plan["key"])
    headers = {"Authorization": f"Bearer {plan['token']}"} if plan.get("token") else {}
    return httpx.AsyncClient(headers=headers, verify=tls, timeout=None, trust_env=False)


@asynccontextmanager
async def connect(plan, used_capabilities):
    """Yields the SDK's client and the protocol version that it negotiated."""
    callbacks = build_callbacks(plan, used_capabilities)
    async with AsyncExitStack() as stack:
        if plan.get("command"):
            command, *args = plan["command"]
            transport = stdio_client(mcp.StdioServerParameters(command=command, args=args, env=dict(os.environ)))
        else:
            http = await stack.enter_async_context(create_http_client(plan))
            transport = streamable_http_client(plan["url"], http_client=http)
        if IS_SDK_1:
            read, write, *_ = await stack.enter_async_context(transport)
            session = await stack.enter_async_context(mcp.ClientSession(read, write, **callbacks))
            yield session, (await session.initialize()).protocolVersion
        else:
            client = mcp.Client(transport, mode=MODES[plan.get("negotiation_mode", "legacy")], **callbacks)
            yield await stack.enter_async_context(client), client.protocol_version


async def list_all_pages(list_page, key):
    result = page = to_json(await list_page())
    while "nextCursor" in page:
        page = to_json(await list_page(cursor=page["nextCursor"]))
        result = {**page, key: result[key] + page[key]}
    return result


async def run_step(client, step, progress_events):
    async def on_progress(progress, total, message):
        progress_events.append({"progress": progress, "total": total, "message": message})

    match step["op"]:
        case op if op in LIST_KEYS:
            return await list_all_pages(getattr(client, op), LIST_KEYS[op])
        case "call":
            result = await client.call_tool(step["name"], step.get("arguments", {}), progress_callback=on_progress)
        case "read_resource":
            result = await client.read_resource(step["uri"])
        case "get_prompt":
            result = await client.get_prompt(step["name"], step.get("arguments"))
        case "complete":
            kind = types.PromptReference if step["ref"]["type"] == "ref/prompt" else types.ResourceTemplateReference
            result = await client.complete(kind(**step["ref"]), step["argument"])
        case "sleep":
            return await asyncio.sleep(step["seconds"], {})
        case op:
            raise SystemExit(f"unknown op {op}")
    return to_json(result)


async def run_plan(plan):
    timeout = plan.get("timeout", 30)
    used_capabilities, outcomes = [], []
    connected, finished = asyncio.Future(), asyncio.Event()

    # SDK 1 cancels the task that opened the session when a POST fails, so the steps run in another task.
    async def hold_session():
        async with connect(plan, used_capabilities) as connection:
            connected.set_result(connection)
            await finished.wait()

    session = asyncio.create_task(hold_session())

    async def await_with_session(future, seconds):
        future = asyncio.ensure_future(future)
        await asyncio.wait([future, session], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if future.done() and future.exception():
            # A failing session fails its pending calls before its task raises the cause.
            await asyncio.wait([session], timeout=0.1 if IS_SDK_1 else 0)
        if session.done():
            future.cancel()
            raise session.exception() or ConnectionError("the session ended")
        if not future.done():
            future.cancel()
            raise TimeoutError(f"timed out after {seconds} s")
        return future.result()

    client = protocol_version = connect_error = None
    try:
        client, protocol_version = await await_with_session(connected, timeout)
    except Exception as error:
        connect_error = error

    for step in plan["steps"]:
        outcome = {"op": step["op"], "protocol_version": protocol_version, "progress": []}
        used_capabilities.clear()
        try:
            if connect_error:
                raise connect_error
            future = run_step(client, step, outcome["progress"])
            outcome["result"] = await await_with_session(future, timeout + step.get("seconds", 0))
        except Exception as error:
            outcome["error"] = describe_error(error)
        outcomes.append({**outcome, "used_capabilities": list(used_capabilities)})

    print(json.dumps(outcomes), flush=True)
    finished.set()
    await asyncio.wait([session], timeout=5)


if __name__ == "__main__":
    plan = json.load(sys.stdin)
    if IS_SDK_1 and plan.get("negotiation_mode", "legacy") != "legacy":
        sys.exit("mcp 1.x supports only session-based revisions")
    asyncio.run(run_plan(plan))
