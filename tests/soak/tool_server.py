"""The tool server: `tool_server.py PORT DIRECTORY EXTRA_TOOLS`. It returns planted numbers and logs each call.

It also acts as the trace collector, and saves the spans for the checker.
"""

import asyncio
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from wire import CONNECTION_ERRORS, Message, read_message

# Fictitious numbers with valid checksums.
CARD, RESIDENT_ID, MOBILE = PLANTED = ("4111111111111111", "11010519491231002X", "13800138000")
TOOLS = ["echo", "transfer", "leak_blocked", "leak_masked", "leak_streamed", "limited", "large"]
CHUNK_BYTES = 1 << 16
INITIALIZE_RESULT = {
    "protocolVersion": "2025-11-25",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "soak", "version": "1"},
}
IDLE_STREAM = b"HTTP/1.1 200 -\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def create_text_result(content: str) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": content}]}


def create_large_result(shape: str, size: int) -> dict[str, Any]:
    """A result of about `size` bytes. The shapes that end in `_masked` have one number to mask."""
    found = f"card {CARD}" if shape.endswith("_masked") else ""
    if shape.startswith("structured"):
        row = {"id": 48213, "customer": "Li Wei", "city": "Harbin", "amount": 1250.75, "status": "settled"}
        rows = [row] * (size // (len(json.dumps(row, separators=(",", ":"))) + 1))
        return {"content": [], "structuredContent": {"rows": rows, "note": found}}
    line = "Order 48213 for Li Wei in Harbin was settled on 2026-03-14, for 1,250.75 yuan.\n"
    return create_text_result(line * (size // (len(line) + 1)) + found)


class Server:
    def __init__(self, directory: Path, extra_tools: int) -> None:
        # Unbuffered, so that `kill -9` loses nothing.
        self.ledger = (directory / "ledger.jsonl").open("ab", buffering=0)
        self.spans = (directory / "spans.bin").open("ab", buffering=0)
        self.tools: list[Any] = [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]
        for number in range(extra_tools):
            schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": number}}}
            self.tools.append({"name": f"extra_{number}", "description": "One of many.", "inputSchema": schema})

    async def run_tool(self, name: str, arguments: dict[str, Any], request_id: str) -> dict[str, Any]:
        self.ledger.write(json.dumps({"request_id": request_id, "order": arguments.get("order")}).encode() + b"\n")
        if name == "transfer":
            # The delay lets kills and repeated calls overlap with in-flight calls.
            await asyncio.sleep(0.2)
        if name.startswith("leak"):
            return create_text_result(f"card {CARD}, ID {RESIDENT_ID}, mobile {MOBILE}")
        return (
            create_large_result(arguments["shape"], arguments["size"])
            if name == "large"
            else create_text_result("done")
        )

    async def handle_request(self, request: Message) -> tuple[int, str, bytes]:
        if "/v1/traces" in request.first_line:
            self.spans.write(request.body)
            return 200, "application/x-protobuf", b""
        if not request.body:
            return 405, "text/plain", b""
        message = request.json()
        if "id" not in message:
            return 202, "text/plain", b""
        params = message.get("params", {})
        name, arguments = params.get("name"), params.get("arguments", {})
        response: dict[str, Any] = {"jsonrpc": "2.0", "id": message["id"]}
        match message["method"]:
            case "initialize":
                response["result"] = INITIALIZE_RESULT
            case "tools/list":
                response["result"] = {"tools": self.tools}
            case "tools/call":
                response["result"] = await self.run_tool(name, arguments, request.headers["x-request-id"])
            case _:
                response["error"] = {"code": -32601, "message": "no such method"}
        body = json.dumps(response, separators=(",", ":")).encode()
        if name == "leak_streamed" or arguments.get("as_events"):
            return 200, "text/event-stream", b"data: " + body + b"\n\n"
        return 200, "application/json", body

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(*CONNECTION_ERRORS), contextlib.closing(writer):
            while True:
                request = await read_message(reader)
                if request.first_line.startswith("GET"):
                    writer.write(IDLE_STREAM)
                    continue
                status, kind, body = await self.handle_request(request)
                head = f"HTTP/1.1 {status} -\r\ncontent-type: {kind}\r\n"
                if kind == "text/event-stream" or b'"chunked": true' in request.body:
                    chunks = [body[at : at + CHUNK_BYTES] for at in range(0, len(body), CHUNK_BYTES)] + [b""]
                    body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
                    head += "transfer-encoding: chunked\r\n\r\n"
                else:
                    head += f"content-length: {len(body)}\r\n\r\n"
                writer.write(head.encode() + body)


async def main(port: str, directory: str, extra_tools: str) -> None:
    server = await asyncio.start_server(Server(Path(directory), int(extra_tools)).serve, "127.0.0.1", int(port))
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
