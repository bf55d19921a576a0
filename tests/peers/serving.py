"""Start-up and shutdown of the Python test servers."""

import os
import socket
import threading

import uvicorn


def serve(app, extra_line=None):
    """Serves an ASGI application on a free loopback port until standard input closes.

    Prints the port when the server is ready, and then `extra_line` if it is given.
    """
    # Naming the protocol makes asyncio set TCP_NODELAY; without it, replies stall for 40 ms.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))

    class Server(uvicorn.Server):
        async def startup(self, sockets=None):
            await super().startup(sockets)
            lines = [f"listening on {listener.getsockname()[1]}"]
            if extra_line:
                lines.append(extra_line)
            print("\n".join(lines), flush=True)

    threading.Thread(target=exit_when_input_closes, daemon=True).start()
    Server(uvicorn.Config(app, log_level="warning")).run([listener])


def exit_when_input_closes():
    while os.read(0, 4096):
        pass
    # A graceful stop would wait for open event streams.
    os._exit(0)
