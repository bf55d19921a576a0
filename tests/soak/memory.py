"""Measures memory for connections, idle streams and large results, and how cost grows with size. Exits 1 on a miss."""

import argparse
import asyncio
import contextlib
import resource
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from harness import Harness, Process
from wire import Connection, Message, create_tool_call

POLICY = {"defaults": {"rate_limit": "1000000/minute", "timeout": "5m", "output": {"action": "mask"}}}
OPEN_TOOLS = {"*": {"anyone": True}}
CONNECTIONS, CONNECTIONS_MEGABYTES = 10_000, 300
STREAMS, STREAM_KILOBYTES = 1000, 64
RESULT_BYTES, RESULT_FACTOR = 30_000_000, 3
# The maximum cost factor for ten times the work. The excess over 10 allows for measurement noise.
GROWTH_FACTOR = 15


def require_success(reply: Message) -> Message:
    if refusal := reply.get_refusal():
        raise RuntimeError(f"a call was refused: {refusal}")
    return reply


def report_result(is_passed: bool, text: str) -> bool:
    print("ok    " if is_passed else "MISSED", text, flush=True)
    return is_passed


class Bench:
    def __init__(self, harness: Harness, upstream: Process) -> None:
        self.harness, self.upstream, self.token = harness, upstream, harness.create_token("user")

    @contextlib.asynccontextmanager
    async def run_sidecar(
        self, upstream: Process | None = None, tools: dict[str, Any] = OPEN_TOOLS, **settings: Any
    ) -> AsyncIterator[tuple[Process, Connection]]:
        """Yields a new process that has served one call, and the connection of that call."""
        policy = POLICY | {"tools": tools}
        sidecar = await self.harness.start_sidecar("sidecar", upstream or self.upstream, policy, **settings)
        with contextlib.closing(await self.harness.connect(sidecar)) as connection:
            require_success(await connection.post(self.token, create_tool_call("echo", {})))
            yield sidecar, connection
        sidecar.kill()

    async def get_connection_count(self, sidecar: Process) -> int:
        return int((await self.harness.fetch_metrics(sidecar)).partition(b"\ncallward_connections ")[2].split()[0])

    async def open_connections(self, protocol: str) -> bool:
        async def open_batch(count: int) -> None:
            for _ in range(count):
                held.append(connection := await self.harness.connect(sidecar))
                post = connection.post_on_http2 if protocol == "h2" else connection.post
                require_success(await post(self.token, create_tool_call("echo", {})))

        held: list[Connection] = []
        async with self.run_sidecar() as (sidecar, first):
            first.close()
            self.harness.tls.set_alpn_protocols([protocol])
            await asyncio.gather(*(open_batch(CONNECTIONS // 20) for _ in range(20)))
            self.harness.tls.set_alpn_protocols(["http/1.1"])
            count = await self.get_connection_count(sidecar)
            peak = sidecar.get_megabytes("VmHWM")
        for connection in held:
            connection.close()
        return report_result(
            count == CONNECTIONS and peak <= CONNECTIONS_MEGABYTES, f"{count} on {protocol}: {peak:.0f} MB"
        )

    async def measure_result_cost(
        self, size: int, arguments: dict[str, Any], path: str = "/mcp"
    ) -> tuple[float, float]:
        """Returns the CPU seconds and the increase of peak memory in MB for one result of `size` bytes."""
        arguments = arguments | {"size": size}
        message = (
            create_tool_call("large", arguments) if path == "/mcp" else {"tool_id": "large", "arguments": arguments}
        )
        async with self.run_sidecar() as (sidecar, connection):
            seconds, megabytes = sidecar.get_cpu_seconds(), sidecar.get_megabytes()
            if len(require_success(await connection.post(self.token, message, path)).body) < size * 0.99:
                raise RuntimeError("the result is short")
            return sidecar.get_cpu_seconds() - seconds, sidecar.get_megabytes("VmHWM") - megabytes

    async def measure_connections(self) -> list[bool]:
        return [await self.open_connections(protocol) for protocol in ("http/1.1", "h2")]

    async def measure_streams(self) -> list[bool]:
        """Each stream has its own user, its own connection to the sidecar and its own to the upstream."""
        with contextlib.ExitStack() as held:
            async with self.run_sidecar() as (sidecar, first):
                first.close()
                before = sidecar.get_megabytes()
                for user in range(STREAMS):
                    connection = held.enter_context(contextlib.closing(await self.harness.connect(sidecar)))
                    await connection.listen(self.harness.create_token(f"user-{user}"))
                count, each = (
                    await self.get_connection_count(sidecar),
                    (sidecar.get_megabytes() - before) * 1000 / STREAMS,
                )
        return [
            report_result(count == STREAMS and each <= STREAM_KILOBYTES, f"{count} idle streams: {each:.0f} KB each")
        ]

    async def measure_results(self) -> list[bool]:
        results = []
        encodings = {"length": {}, "chunked": {"chunked": True}, "events": {"as_events": True}, "REST API": {}}
        for shape in ("text", "text_masked", "structured", "structured_masked"):
            for encoding, arguments in encodings.items():
                path = "/mcp/invoke" if encoding == "REST API" else "/mcp"
                _, megabytes = await self.measure_result_cost(RESULT_BYTES, arguments | {"shape": shape}, path)
                factor = megabytes * 1e6 / RESULT_BYTES
                results.append(
                    report_result(factor <= RESULT_FACTOR, f"{shape}, {encoding}: {megabytes:.0f} MB, {factor:.1f}x")
                )
        return results

    async def measure_cost(self, tools: int = 0, rules: int = 0, users: int = 0) -> tuple[float, float]:
        """Returns the CPU seconds and peak MB for a start, a `tools/list` and one call per tool, rule or user."""
        upstream = await self.harness.start_upstream(extra_tools=tools)
        named = {f"extra_{rule}": {"anyone": True, "when": f"token.sub != 'user-{rule}'"} for rule in range(rules)}
        async with self.run_sidecar(upstream, OPEN_TOOLS | named) as (sidecar, connection):
            require_success(await connection.post(self.token, {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}))
            for number in range(max(tools, rules, users)):
                token = self.harness.create_token(f"user-{number}") if users else self.token
                require_success(
                    await connection.post(token, create_tool_call(f"extra_{number}" if tools else "echo", {}))
                )
            return sidecar.get_cpu_seconds(), sidecar.get_megabytes("VmHWM")

    async def measure_growth(self) -> list[bool]:
        costs = {
            f"{size} to {size * 10} {name}": [await self.measure_cost(**{name: size * scale}) for scale in (1, 10)]
            for name, size in [("tools", 200), ("rules", 200), ("users", 3000)]
        }
        for shape in ("text", "structured"):
            sizes = (RESULT_BYTES // 10, RESULT_BYTES)
            costs[f"3 to 30 MB of {shape}"] = [await self.measure_result_cost(size, {"shape": shape}) for size in sizes]
        return [
            report_result(
                all(after <= before * GROWTH_FACTOR for before, after in zip(baseline, tenfold, strict=True)),
                f"{name}: {baseline[0]:.3f} to {tenfold[0]:.3f} s of CPU, {baseline[1]:.0f} to {tenfold[1]:.0f} MB",
            )
            for name, (baseline, tenfold) in costs.items()
        ]


async def run_measurements(harness: Harness, parts: list[str]) -> bool:
    upstream = await harness.start_upstream()
    harness.make_credentials(upstream)
    bench = Bench(harness, upstream)
    return all([all(await getattr(bench, f"measure_{part}")()) for part in parts])


def main() -> None:
    parts = ["connections", "streams", "results", "growth"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--only", action="append", choices=parts)
    options = parser.parse_args()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with tempfile.TemporaryDirectory() as directory, Harness.open(options.binary, Path(directory)) as harness:
        sys.exit(not asyncio.run(run_measurements(harness, options.only or parts)))


if __name__ == "__main__":
    main()
