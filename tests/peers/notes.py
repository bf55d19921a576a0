"""A FastMCP server with one of each feature, over HTTP, or over stdio with --stdio."""

import asyncio
import sys

from fastmcp import Context, FastMCP
from serving import serve

server = FastMCP("notes")


@server.tool
def add(a: int, b: int) -> int:
    """Adds two integers."""
    return a + b


@server.tool
async def count_up(context: Context) -> str:
    """Counts to three, reporting progress."""
    for step in (1, 2, 3):
        await context.report_progress(step, 3, f"step {step}")
        await asyncio.sleep(0.05)
    return "counted to 3"


@server.resource("notes://index")
def index() -> str:
    """The names of the notes."""
    return "first, second"


@server.resource("notes://note/{name}")
def note(name: str) -> str:
    """One note."""
    return f"The note called {name}."


@server.prompt
def summarize(topic: str) -> str:
    """Asks for a summary."""
    return f"Summarize the notes on {topic}."


if __name__ == "__main__":
    if sys.argv[1:] == ["--stdio"]:
        server.run(show_banner=False, log_level="WARNING")
    else:
        serve(server.http_app())
