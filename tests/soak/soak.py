"""Runs two replicas under mixed load through a secret rotation and injected faults, then checks the files."""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

import checker
from faults import FaultInjector
from harness import TIMEOUT_SECONDS, Harness, Process
from redis_group import RedisGroup
from tool_server import CARD, MOBILE
from wire import CONNECTION_ERRORS, Connection, Message, create_tool_call

CALLER_COUNT, USER_COUNT = 24, 200
SIMULTANEOUS_ORDER_INTERVAL_SECONDS = 0.2
# Longer than a failover takes.
REPEAT_DELAY_SECONDS = 10
CONTROLS = ["output", "idempotency", "audit"]


def create_policy(without: list[str]) -> dict[str, Any]:
    def create_output_rule(action: str) -> dict[str, Any]:
        return {"anyone": True, "read_only": True, "output": {"action": "allow" if "output" in without else action}}

    keyed = {} if "idempotency" in without else {"idempotency": {"argument": "order"}}
    tools = {
        "echo": {"anyone": True},
        "large": create_output_rule("mask"),
        "leak_blocked": create_output_rule("block"),
        "leak_masked": create_output_rule("mask"),
        "leak_streamed": create_output_rule("mask"),
        "limited": {"anyone": True, "rate_limit": "3/minute"},
        "transfer": {"anyone": True, **keyed},
    }
    return {"defaults": {"timeout": "5s"}, "tools": tools}


class LoadGenerator:
    def __init__(self, harness: Harness, replicas: list[Process], rate: float) -> None:
        self.harness, self.replicas, self.rate = harness, replicas, rate
        self.tokens = [harness.create_token(f"user-{user}") for user in range(USER_COUNT)]
        self.answers = (harness.directory / "answers.jsonl").open("w")
        self.orders = 0
        self.is_stopped = False

    def create_request(self, generator: random.Random) -> tuple[str, dict[str, Any], str]:
        """Returns the token, the message and the path of a random request."""
        token = generator.choice(self.tokens)
        tool = generator.choice(
            ["echo", "transfer"] * 4 + ["leak_blocked", "leak_masked", "leak_streamed", "limited", "?"]
        )
        arguments: dict[str, Any] = {"note": f"call {MOBILE} about {CARD}"}
        if tool == "transfer":
            # Most orders are sent again, by any caller to either replica, soon or much later.
            self.orders += generator.random() < 0.4
            order = max(
                0, self.orders - generator.choice([0, 0, 1, 5, generator.randrange(50), generator.randrange(500)])
            )
            token, arguments = self.tokens[order % USER_COUNT], {"order": f"order-{order}"}
        elif tool == "limited":
            token = self.tokens[0]
        elif generator.random() < 0.01:
            tool, arguments = (
                "large",
                {"shape": generator.choice(["text_masked", "structured_masked"]), "size": 200_000},
            )
        elif generator.random() < 0.03:
            token = "not-a-token"
        if generator.random() < 0.2:
            return token, {"tool_id": tool, "arguments": arguments}, "/mcp/invoke"
        return token, create_tool_call(tool, arguments), "/mcp"

    def record_answer(self, reply: Message) -> None:
        refusal = reply.get_refusal()
        answer = {
            "request_id": reply.headers["x-request-id"],
            "outcome": refusal.get("error_type", "passed"),
            "executed": refusal.get("executed"),
            "has_planted": checker.contains_planted_value(reply.body + str(reply.headers).encode()),
        }
        print(json.dumps(answer), file=self.answers)

    async def send_simultaneous_orders(self) -> None:
        """Sends each new order to both replicas at once, so that they race for its idempotency key.

        Each is repeated after `REPEAT_DELAY_SECONDS`, which finds a record that a failover lost meanwhile.
        """
        sent_orders: deque[tuple[float, int]] = deque()

        async def send_order(connection: Connection, order: int) -> None:
            message = create_tool_call("transfer", {"order": f"order-{order}"})
            with contextlib.suppress(*CONNECTION_ERRORS):
                self.record_answer(await connection.post(self.tokens[order % USER_COUNT], message))

        while not self.is_stopped:
            await asyncio.sleep(SIMULTANEOUS_ORDER_INTERVAL_SECONDS)
            with contextlib.suppress(*CONNECTION_ERRORS), contextlib.ExitStack() as stack:
                connections = []
                for replica in self.replicas:
                    connections.append(stack.enter_context(contextlib.closing(await self.harness.connect(replica))))
                self.orders += 1
                order = self.orders
                sent_orders.append((time.monotonic(), order))
                await asyncio.gather(*(send_order(connection, order) for connection in connections))
                while sent_orders and time.monotonic() - sent_orders[0][0] > REPEAT_DELAY_SECONDS:
                    await send_order(connections[0], sent_orders.popleft()[1])

    async def run_caller(self, generator: random.Random) -> None:
        connection: Connection | None = None
        due = time.monotonic()
        while not self.is_stopped:
            due = max(due + generator.expovariate(self.rate / CALLER_COUNT), time.monotonic() - 1)
            await asyncio.sleep(due - time.monotonic())
            try:
                connection = connection or await self.harness.connect(generator.choice(self.replicas))
                # For 2% of the requests, the caller disconnects after 20 ms.
                timeout = 0.02 if generator.random() < 0.02 else TIMEOUT_SECONDS
                reply = await asyncio.wait_for(connection.post(*self.create_request(generator)), timeout)
            except CONNECTION_ERRORS as error:
                if isinstance(error, TimeoutError) and timeout == TIMEOUT_SECONDS:
                    raise
            else:
                self.record_answer(reply)
                if generator.random() > 0.02:
                    continue
            if connection:
                connection.close()
            connection = None


async def sample_resources(process: Process, load: LoadGenerator) -> None:
    with (process.directory / "samples.jsonl").open("w") as samples:
        while not load.is_stopped:
            await asyncio.sleep(1)
            print(
                json.dumps({"megabytes": process.get_megabytes(), "descriptors": process.count_descriptors()}),
                file=samples,
            )


async def run_soak(harness: Harness, options: argparse.Namespace) -> None:
    upstream, collector = await harness.start_upstream(), await harness.start_upstream("collector")
    redis = await RedisGroup.start(harness)
    harness.make_credentials(upstream)
    settings = {
        "redis": redis.get_settings(),
        "tracing": {"otlp_endpoint": f"http://127.0.0.1:{collector.port}"},
    } | ({"audit": {"path": "/dev/null"}} if "audit" in options.without else {})
    rules = create_policy(options.without)
    replicas = [await harness.start_sidecar(name, upstream, rules, **settings) for name in checker.REPLICAS]
    injector = FaultInjector(harness, redis, upstream, replicas, options.seed)
    load = LoadGenerator(harness, replicas, options.rate)
    async with asyncio.TaskGroup() as tasks:
        for caller in range(CALLER_COUNT):
            tasks.create_task(load.run_caller(random.Random(f"{options.seed}/{caller}")))
        tasks.create_task(load.send_simultaneous_orders())
        # The rotation comes first because it restarts both replicas, which would hide a memory leak.
        await injector.rotate_secret(step_seconds=max(5, options.seconds / 40))
        tasks.create_task(sample_resources(replicas[0], load))
        await injector.inject_faults(options.seconds)
        await asyncio.sleep(REPEAT_DELAY_SECONDS)
        load.is_stopped = True
    load.answers.close()
    for replica in replicas:
        (harness.directory / f"{replica.name}.metrics").write_bytes(await harness.fetch_metrics(replica))
        await replica.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("directory", type=Path, help="a new directory for the run's files")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=int, default=900, help="how long to inject faults after the rotation")
    parser.add_argument("--rate", type=float, default=50, help="calls a second")
    parser.add_argument("--without", action="append", default=[], choices=CONTROLS, help="switch a control off")
    options = parser.parse_args()
    options.directory.mkdir(parents=True)
    with Harness.open(options.binary, options.directory) as harness:
        asyncio.run(run_soak(harness, options))
    sys.exit(checker.check_run(options.binary, options.directory))


if __name__ == "__main__":
    main()
