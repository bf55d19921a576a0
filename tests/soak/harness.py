"""Starts the processes of a run on loopback, with their files in one directory."""

import asyncio
import contextlib
import json
import random
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import jwt
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from wire import CONNECTION_ERRORS, Connection

ISSUER, AUDIENCE = "https://idp.test", "https://tools.test/mcp"
TIMEOUT_SECONDS = 120


def find_free_port() -> int:
    """Returns a port below the ephemeral range, so that no other socket takes it while its server is down."""
    while True:
        port = random.randrange(26_000, 32_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


async def wait_until(description: str, condition: Callable[[], Awaitable[bool]]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not await condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {TIMEOUT_SECONDS} s waiting for {description}")
        await asyncio.sleep(0.2)


class Process:
    """A server that can be killed and started again on the same port."""

    def __init__(self, name: str, port: int, command: list[str], directory: Path) -> None:
        self.name, self.port, self.command, self.directory = name, port, command, directory
        self.child = self.spawn()

    def spawn(self) -> "subprocess.Popen[bytes]":
        with (self.directory / f"{self.name}.log").open("ab") as log:
            return subprocess.Popen(self.command, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    async def wait_until_listening(self) -> "Process":
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.child.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(*CONNECTION_ERRORS):
                (await Connection.open(self.port, None)).close()
                return self
            await asyncio.sleep(0.05)
        raise RuntimeError(f"{self.name} does not start:\n{(self.directory / f'{self.name}.log').read_text()}")

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    async def stop(self) -> None:
        """Sends SIGTERM, which must end in exit code 0."""
        self.child.terminate()
        if code := await asyncio.to_thread(self.child.wait, TIMEOUT_SECONDS):
            raise RuntimeError(f"{self.name} exited with {code}")

    async def restart(self) -> None:
        self.child = self.spawn()
        await self.wait_until_listening()

    def get_megabytes(self, field: str = "VmRSS") -> float:
        """`VmRSS` is resident memory now, and `VmHWM` its peak."""
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6

    def count_descriptors(self) -> int:
        return len(list(Path(f"/proc/{self.child.pid}/fd").iterdir()))

    def get_cpu_seconds(self) -> float:
        """Returns the CPU time of all threads, which depends little on other load on the machine."""
        threads = Path(f"/proc/{self.child.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


class Harness:
    def __init__(self, binary: Path, directory: Path) -> None:
        self.binary, self.directory = str(binary.resolve()), directory.resolve()
        self.processes: list[Process] = []
        self.admin_ports: dict[str, int] = {}

    @classmethod
    @contextlib.contextmanager
    def open(cls, binary: Path, directory: Path) -> Iterator["Harness"]:
        harness = cls(binary, directory)
        try:
            yield harness
        finally:
            for process in harness.processes:
                process.kill()

    async def start(self, name: str, port: int, *command: str) -> Process:
        self.processes.append(Process(name, port, list(command), self.directory))
        return await self.processes[-1].wait_until_listening()

    async def start_upstream(self, name: str = "upstream", extra_tools: int = 0) -> Process:
        port, script = find_free_port(), str(Path(__file__).resolve().with_name("tool_server.py"))
        return await self.start(
            name, port, sys.executable, "-B", script, str(port), str(self.directory), str(extra_tools)
        )

    def make_credentials(self, upstream: Process) -> None:
        command = [self.binary, "init", "init", "--url", f"http://127.0.0.1:{upstream.port}/mcp"]
        subprocess.run(command, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)
        certs = self.directory / "init/certs"
        self.tls = ssl.create_default_context(cafile=certs / "ca.pem")
        self.tls.load_cert_chain(certs / "client.pem", certs / "client.key")
        self.signing_key: Any = load_pem_private_key((certs / "signing.key").read_bytes(), None)
        self.key_id = json.loads((certs / "jwks.json").read_text())["keys"][0]["kid"]

    def create_token(self, user: str) -> str:
        claims = {"iss": ISSUER, "aud": AUDIENCE, "sub": user, "exp": int(time.time()) + 86_400}
        return str(jwt.encode(claims, self.signing_key, "ES256", {"kid": self.key_id}))

    async def start_sidecar(self, name: str, upstream: Process, policy: dict[str, Any], **settings: Any) -> Process:
        port, self.admin_ports[name] = find_free_port(), find_free_port()
        server = {
            "public_url": AUDIENCE,
            "upstream": {"url": f"http://127.0.0.1:{upstream.port}/mcp"},
            "policy": f"{name}-policy.yaml",
        }
        config = {
            "listen": f"127.0.0.1:{port}",
            "workers": 2,
            "secret_file": "init/secret.key",
            "tls": {"cert": "init/certs/server.pem", "key": "init/certs/server.key", "client_ca": "init/certs/ca.pem"},
            "issuers": [{"issuer": ISSUER, "jwks": "init/certs/jwks.json"}],
            "audit": {"path": f"{name}-audit.jsonl"},
            "admin": {"listen": f"127.0.0.1:{self.admin_ports[name]}"},
            "servers": {"bank": server},
        }
        (self.directory / f"{name}-policy.yaml").write_text(json.dumps(policy, indent=1))
        (self.directory / f"{name}.yaml").write_text(json.dumps(config | settings, indent=1))
        return await self.start(name, port, self.binary, "serve", "-c", f"{name}.yaml")

    async def connect(self, sidecar: Process) -> Connection:
        return await Connection.open(sidecar.port, self.tls)

    async def fetch_metrics(self, sidecar: Process) -> bytes:
        with contextlib.closing(await Connection.open(self.admin_ports[sidecar.name], None)) as connection:
            return (await connection.get("/metrics")).body
