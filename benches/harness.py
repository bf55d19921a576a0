"""Creates the credentials, processes and load of a benchmark, in a temporary directory."""

import base64
import contextlib
import dataclasses
import json
import os
import pathlib
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple

from results import END_MARKER, REPOSITORY_ROOT

CALLWARD = os.environ.get("CALLWARD", str(REPOSITORY_ROOT / "target/release/callward"))
DRIVER = str(REPOSITORY_ROOT / "target/bench/release/driver")
ISSUER, AUDIENCE = "https://idp.test", "https://tools.test/mcp"
# The proxy has one core. The load generator, the tool server and Redis share another.
PROXY_CORE, OTHER_CORE = (["taskset", "-c", str(core)] for core in sorted(os.sched_getaffinity(0))[:2])
ARGUMENTS = {"account": "A-1042", "since": "2026-01-01", "limit": 50}
INPUT_SCHEMA = {
    "type": "object",
    "required": ["account"],
    "properties": {
        "account": {"type": "string", "maxLength": 20},
        "since": {"type": "string"},
        "limit": {"type": "integer", "minimum": 1},
    },
}
RULE = {"scopes": ["read"], "read_only": True, "rate_limit": "1000000/minute"}
PLAIN_HEADERS = {"content-type": "application/json", "accept": "application/json, text/event-stream"}


@dataclasses.dataclass(frozen=True)
class Load:
    body: str
    headers: dict[str, str]
    path: str = "/mcp"
    # A reply without this text stops the benchmark.
    expect: str = END_MARKER
    connections: int = 32
    tokens: str = "users.txt"
    # The load ends when each token has been sent.
    tokens_once: bool = False
    http2: bool = False
    reconnect: bool = False
    session: bool = False
    keyed: bool = False

    def with_changes(self, **changes: Any) -> "Load":
        return dataclasses.replace(self, **changes)


def build_request(method: str, **params: Any) -> Load:
    """Returns the load for one request of the stateless revision."""
    version, prefix = "2026-07-28", "io.modelcontextprotocol/"
    meta = {f"{prefix}protocolVersion": version, f"{prefix}clientCapabilities": {}}
    mcp_headers = {"mcp-protocol-version": version, "mcp-method": method}
    mcp_headers |= {"mcp-name": params["name"]} if "name" in params else {}
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params | {"_meta": meta}}
    return Load(json.dumps(message, ensure_ascii=False), PLAIN_HEADERS | mcp_headers)


def build_call(tool: str = "lookup", arguments: object = ARGUMENTS) -> Load:
    return build_request("tools/call", name=tool, arguments=arguments)


class Proxy(NamedTuple):
    port: int
    process: subprocess.Popen[bytes]

    def get_cpu_seconds(self) -> float:
        # This is Linux's clock ID for the CPU time of all threads of another process.
        return time.clock_gettime((~self.process.pid << 3) | 2)

    def get_peak_memory_mb(self) -> float:
        status = pathlib.Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def read_log(self) -> str:
        return pathlib.Path(f"../{self.port}.log").read_text()

    def measure_load(self, load: Load, seconds: float) -> dict[str, float]:
        load_config = json.dumps(dataclasses.asdict(load) | {"port": self.port, "seconds": seconds})
        before = self.get_cpu_seconds()
        command = [*OTHER_CORE, DRIVER, "load"]
        driver = subprocess.run(command, input=load_config, stdout=subprocess.PIPE, text=True, check=True)
        results: dict[str, float] = json.loads(driver.stdout)
        return results | {"cpu_us": 1e6 * (self.get_cpu_seconds() - before) / results["calls"]}


def write_file(name: str, value: object) -> None:
    pathlib.Path(name).write_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def run_openssl(arguments: str) -> bytes:
    return subprocess.run(["openssl", *arguments.split()], capture_output=True, check=True).stdout


def create_credentials() -> None:
    def encode_base64url(data: bytes) -> str:
        return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

    request_options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    run_openssl(f"{request_options} -subj /CN=ca -keyout ca.key -out ca.pem")
    for name in ("server", "client"):
        extensions = f"-addext basicConstraints=CA:FALSE -addext extendedKeyUsage={name}Auth"
        extensions += " -addext subjectAltName=DNS:localhost"
        files = f"-keyout {name}.key -out {name}.pem -CA ca.pem -CAkey ca.key"
        run_openssl(f"{request_options} -subj /CN={name} {files} {extensions}")
    write_file("server.bundle", pathlib.Path("server.pem").read_text() + pathlib.Path("server.key").read_text())
    write_file("secret.key", os.urandom(32).hex())
    run_openssl("genpkey -algorithm RSA -out RS256.key")
    run_openssl("genpkey -algorithm ED25519 -out EdDSA.key")
    modulus = bytes.fromhex(run_openssl("rsa -in RS256.key -noout -modulus").decode().split("=")[1])
    point = run_openssl("pkey -in EdDSA.key -pubout -outform DER")[-32:]
    keys = {
        "RS256": {"kty": "RSA", "n": encode_base64url(modulus), "e": "AQAB"},
        "EdDSA": {"kty": "OKP", "crv": "Ed25519", "x": encode_base64url(point)},
    }
    write_file("jwks.json", {"keys": [key | {"kid": name, "alg": name, "use": "sig"} for name, key in keys.items()]})
    create_tokens("users.txt", "RS256", 200)


def create_tokens(name: str, algorithm: str, users: int, **extra_claims: object) -> None:
    now = int(time.time())
    claims = {"iss": ISSUER, "aud": AUDIENCE, "scope": "read", "iat": now, "exp": now + 7200, **extra_claims}
    with open(name, "wb") as tokens:
        subprocess.run([DRIVER, "tokens", algorithm, str(users), json.dumps(claims)], stdout=tokens, check=True)


@contextlib.contextmanager
def enter_temporary_directory() -> Iterator[None]:
    """Changes to a directory with new credentials. Logs go to its parent, so that they trigger no file watcher."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(tempfile.mkdtemp(dir=scratch)):
        create_credentials()
        yield


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def build_tool_list(schemas: dict[str, Any]) -> dict[str, Any]:
    tools = [{"name": name, "description": "Lists entries.", "inputSchema": schema} for name, schema in schemas.items()]
    return {"resultType": "complete", "tools": tools, "ttlMs": 0, "cacheScope": "private"}


class Harness(contextlib.ExitStack):
    """Runs a tool server that returns `replies`. Every process that it starts is killed when the `with` block exits."""

    def __init__(self, replies: dict[str, Any]) -> None:
        super().__init__()
        write_file("replies.json", {name: json.dumps(reply, ensure_ascii=False) for name, reply in replies.items()})
        self.upstream_port = find_free_port()
        self.upstream = f"http://127.0.0.1:{self.upstream_port}"
        self.start_process([*OTHER_CORE, DRIVER, "serve", str(self.upstream_port)], self.upstream_port)

    def start_process(self, command: list[str], port: int) -> Proxy:
        with open(f"../{port}.log", "wb") as log:
            proxy = Proxy(port, subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT))
        self.callback(proxy.process.wait)
        self.callback(proxy.process.kill)
        deadline = time.monotonic() + 30
        while proxy.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return proxy
            time.sleep(0.002)
        raise SystemExit(f"{command} did not start: {proxy.read_log()[-2000:]}")

    def start_redis(self) -> Proxy:
        port = find_free_port()
        # Idempotency records need an append-only file. It is not synced, so that the disk's speed is not measured.
        options = f"--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync no --appenddirname {port}-redis"
        return self.start_process([*OTHER_CORE, "redis-server", *options.split(), "--dir", "..", "--save", ""], port)

    def start_callward(
        self, upstreams: dict[str, Any], redis: Proxy | None = None, workers: int = 1, pinned: bool = True
    ) -> Proxy:
        """Starts callward, which serves each of `upstreams` at `/NAME` with `policy.yaml`."""
        port = find_free_port()
        servers = {
            name: {
                "public_url": f"https://tools.test/{name}",
                "audiences": [AUDIENCE],
                "upstream": upstream,
                "policy": "policy.yaml",
            }
            for name, upstream in upstreams.items()
        }
        settings = {
            "listen": f"127.0.0.1:{port}",
            "secret_file": "secret.key",
            "workers": workers,
            "state_dir": f"../{port}-state",
            "tls": {"cert": "server.pem", "key": "server.key", "client_ca": "ca.pem"},
            "issuers": [{"issuer": ISSUER, "jwks": "jwks.json"}],
            "audit": {"path": f"../{port}.jsonl"},
            "tracing": {"otlp_endpoint": self.upstream},
            "servers": servers,
        }
        write_file(f"{port}.yaml", settings | ({"redis": {"url": f"redis://127.0.0.1:{redis.port}"}} if redis else {}))
        return self.start_process([*(PROXY_CORE if pinned else []), CALLWARD, "serve", "-c", f"{port}.yaml"], port)

    def verify_audit_and_traces(self, calls: dict[Proxy, float]) -> None:
        """Exits unless callward wrote an audit record and exported a trace for each of `calls`."""
        for proxy, count in calls.items():
            with open(f"../{proxy.port}.jsonl", "rb") as log:
                if (records := sum(b'"decision"' in line for line in log)) < count:
                    raise SystemExit(f"callward wrote {records} audit records for {count} calls")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(80):
            if (traces := int(opener.open(f"{self.upstream}/traced").read())) >= sum(calls.values()):
                return
            time.sleep(0.1)
        raise SystemExit(f"callward exported {traces} traces for {sum(calls.values())} calls")
