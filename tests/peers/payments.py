"""A server on the official Python SDK that has an inline icon, and a tool that fails after its side effect."""

import base64
import struct
import zlib

from mcp.server.mcpserver import Image, MCPServer
from mcp.shared.exceptions import MCPError
from mcp.types import Icon, ResourceLink
from serving import serve


def build_png():
    """Returns a PNG file of one grey pixel."""

    def build_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(b"\x00\x80")), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(build_chunk(*chunk) for chunk in chunks)


ICONS = [Icon(src="data:image/png;base64," + base64.b64encode(build_png()).decode(), mime_type="image/png")]

server = MCPServer("payments", icons=ICONS, log_level="CRITICAL")
payments = []


@server.tool()
async def pay_and_fail(error_code: int) -> str:
    """Makes a payment, then raises the JSON-RPC error `error_code`."""
    payments.append(error_code)
    raise MCPError(error_code, "failed after the payment")


@server.tool(icons=ICONS)
async def count_payments() -> int:
    """Returns the number of payments made."""
    return len(payments)


@server.tool(structured_output=False)
async def get_receipt_link():
    """Returns a link that has an icon."""
    return ResourceLink(type="resource_link", uri="receipts://latest", name="receipt", icons=ICONS)


@server.tool(structured_output=False)
async def get_receipt_image():
    """Returns an image as content."""
    return Image(data=build_png(), format="png")


if __name__ == "__main__":
    serve(server.streamable_http_app())
