"""A minimal HTTP implementation, so that the load generator and the tool server use little CPU."""

import asyncio
import json
import ssl
from dataclasses import dataclass
from typing import Any

# The exceptions that a connection raises when its peer is killed.
CONNECTION_ERRORS = (OSError, EOFError)
# HTTP/2's frame types and flags.
DATA, HEADERS, SETTINGS = 0, 1, 4
END_STREAM, END_HEADERS = 1, 4


@dataclass
class Message:
    first_line: str
    headers: dict[str, str]
    body: bytes

    def json(self) -> Any:
        """The body, or the last message of an event stream."""
        is_stream = self.headers.get("content-type") == "text/event-stream"
        return json.loads(self.body.rpartition(b"data: ")[2] if is_stream else self.body)

    def get_refusal(self) -> dict[str, Any]:
        """Returns the refusal from a tool result, a JSON-RPC error or a REST body. It is empty for a success."""
        body = self.json()
        meta = body.get("result", {}).get("_meta", {})
        candidates = [meta.get("callward/refusal", {}), body.get("error", {}).get("data", {}), body]
        return next((fields for fields in candidates if "error_type" in fields), {})


async def read_message(reader: asyncio.StreamReader) -> Message:
    first_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
    if headers.get("transfer-encoding") != "chunked":
        return Message(first_line, headers, await reader.readexactly(int(headers.get("content-length", 0))))
    chunks = []
    while size := int(await reader.readuntil(b"\r\n"), 16):
        chunks.append((await reader.readexactly(size + 2))[:-2])
    await reader.readexactly(2)
    return Message(first_line, headers, b"".join(chunks))


def create_tool_call(tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}


def encode_http2_frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def encode_hpack_string(text: str) -> bytes:
    """Encodes an ASCII `text` of up to 16 KiB, without Huffman coding."""
    excess = len(text) - 127
    return bytes([len(text)] if excess < 0 else [127, 128 | excess % 128, excess // 128]) + text.encode()


def create_headers(token: str) -> dict[str, str]:
    kinds = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    return {"authorization": f"Bearer {token}"} | kinds


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    @classmethod
    async def open(cls, port: int, tls: ssl.SSLContext | None) -> "Connection":
        return cls(*await asyncio.open_connection("127.0.0.1", port, ssl=tls))

    def send(self, method: str, path: str, headers: dict[str, str], body: str = "") -> None:
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"{method} {path} HTTP/1.1\r\nhost: localhost\r\n{lines}content-length: {len(body)}\r\n\r\n"
        self.writer.write((head + body).encode())

    async def get(self, path: str) -> Message:
        self.send("GET", path, {})
        return await read_message(self.reader)

    async def post(self, token: str, message: dict[str, Any], path: str = "/mcp") -> Message:
        self.send("POST", path, create_headers(token), json.dumps(message))
        return await read_message(self.reader)

    async def listen(self, token: str) -> None:
        """Opens a listening stream, and leaves it open."""
        self.send("GET", "/mcp", create_headers(token))
        if b"text/event-stream" not in (head := await self.reader.readuntil(b"\r\n\r\n")):
            raise RuntimeError(f"no stream was opened: {head!r}")

    async def post_on_http2(self, token: str, message: dict[str, Any]) -> Message:
        """The first and only request of an HTTP/2 connection. The reply's headers are not decoded."""
        fields = {":method": "POST", ":scheme": "https", ":authority": "localhost", ":path": "/mcp"}
        block = b"".join(
            b"\x40" + b"".join(map(encode_hpack_string, field)) for field in (fields | create_headers(token)).items()
        )
        self.writer.write(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + encode_http2_frame(SETTINGS, 0, 0, b"")
            + encode_http2_frame(HEADERS, END_HEADERS, 1, block)
            + encode_http2_frame(DATA, END_STREAM, 1, json.dumps(message).encode())
        )
        while True:
            head = await self.reader.readexactly(9)
            payload = await self.reader.readexactly(int.from_bytes(head[:3]))
            if head[3] == DATA:
                return Message("", {}, payload)

    def close(self) -> None:
        self.writer.transport.abort()
