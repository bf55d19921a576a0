"""The faults and the secret rotation of a soak run. Each is logged to `faults.jsonl` once it is complete."""

import asyncio
import json
import random
import secrets
import time

from harness import Harness, Process
from redis_group import RedisGroup

OLD_SECRET, NEW_SECRET = "init/secret.key", "init/new-secret.key"


class FaultInjector:
    def __init__(
        self, harness: Harness, redis: RedisGroup, upstream: Process, replicas: list[Process], seed: int
    ) -> None:
        self.harness, self.redis, self.upstream, self.replicas = harness, redis, upstream, replicas
        self.random = random.Random(seed)
        self.start_time = time.monotonic()

    def log_fault(self, name: str) -> None:
        print(f"{time.monotonic() - self.start_time:6.0f} s  {name}", flush=True)
        with (self.harness.directory / "faults.jsonl").open("a") as faults:
            print(json.dumps({"name": name}), file=faults)

    async def rotate_secret(self, step_seconds: float) -> None:
        """The two rollouts of docs/operating.md. The load runs for `step_seconds` before each restart."""
        (self.harness.directory / NEW_SECRET).write_text(secrets.token_hex(32))
        for current, previous in [(OLD_SECRET, NEW_SECRET), (NEW_SECRET, OLD_SECRET)]:
            for replica in self.replicas:
                await asyncio.sleep(step_seconds)
                await replica.stop()
                path = self.harness.directory / f"{replica.name}.yaml"
                config = json.loads(path.read_text()) | {"secret_file": current, "previous_secret_files": [previous]}
                path.write_text(json.dumps(config, indent=1))
                await replica.restart()
        self.log_fault("rotate_secret")

    async def inject_faults(self, seconds: float) -> None:
        """Injects the faults in rounds of a random order. The first round is completed even if `seconds` is over."""
        faults = [self.kill_redis, self.fail_over_redis, self.kill_upstream, self.kill_replica, self.delete_audit_logs]
        deadline = time.monotonic() + seconds
        fault_count = 0
        while fault_count < len(faults) or time.monotonic() < deadline:
            if fault_count % len(faults) == 0:
                self.random.shuffle(faults)
            fault = faults[fault_count % len(faults)]
            await fault()
            self.log_fault(fault.__name__)
            fault_count += 1
            await asyncio.sleep(self.random.uniform(3, 12))

    async def kill_and_restart(self, process: Process) -> None:
        process.kill()
        await asyncio.sleep(self.random.uniform(0.1, 3))
        await process.restart()

    async def kill_redis(self) -> None:
        """Depending on the length of the outage, the primary resumes from its file or is replaced."""
        await self.kill_and_restart(await self.redis.wait_for_healthy_primary())

    async def fail_over_redis(self) -> None:
        await self.redis.fail_over()

    async def kill_upstream(self) -> None:
        await self.kill_and_restart(self.upstream)

    async def kill_replica(self) -> None:
        """The first replica is never killed, since a restart would hide a memory leak."""
        await self.kill_and_restart(self.replicas[1])

    async def delete_audit_logs(self) -> None:
        for path in self.harness.directory.glob("*-audit.jsonl"):
            path.unlink()
