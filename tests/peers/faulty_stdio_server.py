"""A stateful stdio server that has a grandchild process and injects faults on request.

Each start appends both process IDs to the file `started`. The server exits immediately if the file `fail_on_start`
exists, and creates the file `exited` after a normal shutdown.
"""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

TOOLS = [
    "set_value",
    "get_value",
    "get_environment",
    "flood_output",
    "send_malformed_response",
    "wait",
    "list_cancelled",
    "elicit",
    "progress",
    "exit",
]
state = {"value": "", "initialized": False, "cancelled": [], "pending": {}, "eliciting_request_id": None}
stdout_lock = threading.Lock()


def send_message(**message: object) -> None:
    with stdout_lock:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def send_text_result(request_id: object, text: object) -> None:
    send_message(id=request_id, result={"content": [{"type": "text", "text": str(text)}]})


def call_tool(request_id: object, params: dict) -> None:
    value = params.get("arguments", {}).get("value", "")
    match params["name"]:
        case "set_value":
            state["value"] = value
            send_message(method="notifications/message", params={"level": "info", "data": value})
            threading.Timer(0.2, send_text_result, [request_id, value]).start()
        case "get_value":
            send_text_result(request_id, state["value"])
        case "get_environment":
            send_text_result(request_id, json.dumps(dict(os.environ)))
        case "flood_output":
            print(
                f"\x1b[2Jcard {value} key {os.environ.get('API_KEY')}", *["." * 1023] * 1024, sep="\n", file=sys.stderr
            )
            print("a line that is not JSON", value, flush=True)
            send_text_result(request_id, "answered")
        case "send_malformed_response":
            print(f'{{"jsonrpc":"2.0","id":{request_id},"result":{{"a":1,"a":2}}}}', flush=True)
        case "wait" | "progress":
            state["pending"][request_id] = value
            send_message(
                method="notifications/progress",
                params={"progressToken": params["_meta"]["progressToken"], "progress": 1},
            )
        case "list_cancelled":
            send_text_result(request_id, ",".join(state["cancelled"]))
        case "elicit":
            state["eliciting_request_id"] = request_id
            send_message(id="q", method="elicitation/create", params={"message": "Sure?"})
        case "exit":
            os._exit(1)


devnull = subprocess.DEVNULL
grandchild = subprocess.Popen(["sleep", "300"], stdin=devnull, stdout=devnull, stderr=devnull)
with Path("started").open("a") as started:
    print(os.getpid(), grandchild.pid, file=started)
if Path("fail_on_start").exists():
    sys.exit(1)
for line in sys.stdin:
    message = json.loads(line)
    match message.get("method"):
        case "initialize" if not state["initialized"]:
            state["initialized"] = True
            server_info = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            send_message(id=message["id"], result={**server_info, "serverInfo": {"name": "faulty", "version": "1"}})
        case "tools/list":
            send_message(
                id=message["id"],
                result={"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]},
            )
        case "tools/call":
            call_tool(message["id"], message["params"])
        case "notifications/roots/list_changed":
            send_message(id="r", method="roots/list")
        case "notifications/cancelled":
            state["cancelled"].append(state["pending"].get(message["params"]["requestId"], "?"))
        case None:
            send_text_result(state["eliciting_request_id"], message.get("result", "declined"))
        case _ if "id" in message:
            send_message(id=message["id"], error={"code": -32601, "message": "Method not found"})
send_message(method="notifications/message", params={"level": "info", "data": "shutting down"})
Path("exited").touch()
