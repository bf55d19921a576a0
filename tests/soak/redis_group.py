"""A Redis primary with two replicas, monitored by three sentinels."""

import asyncio
import signal
import subprocess

from harness import Harness, Process, find_free_port, wait_until

MASTER_NAME = "main"
NODE_COUNT = SENTINEL_COUNT = 3
NODE_SETTINGS = """
appendonly yes
appendfsync always
aof-use-rdb-preamble no
maxmemory-policy noeviction
repl-diskless-sync-delay 0
save ""
"""
REPLICATION_OUTAGE_SECONDS = 2


async def run_command(server: Process, *words: str) -> str:
    command = ["redis-cli", "-h", "127.0.0.1", "-p", str(server.port), *words]
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, check=True)
    return result.stdout


async def start_server(harness: Harness, name: str, settings: str, *options: str) -> Process:
    """The server gets a configuration file, in which it saves its role across restarts."""
    port, directory = find_free_port(), harness.directory / name
    directory.mkdir()
    (directory / "redis.conf").write_text(f'bind 127.0.0.1\nport {port}\ndir "{directory}"\n{settings}')
    return await harness.start(name, port, "redis-server", str(directory / "redis.conf"), *options)


class RedisGroup:
    def __init__(self, nodes: list[Process], sentinels: list[Process]) -> None:
        self.nodes, self.sentinels = nodes, sentinels

    @classmethod
    async def start(cls, harness: Harness) -> "RedisGroup":
        primary = await start_server(harness, "redis-0", NODE_SETTINGS)
        replica_settings = f"{NODE_SETTINGS}replicaof 127.0.0.1 {primary.port}\n"
        replicas = [await start_server(harness, f"redis-{index}", replica_settings) for index in range(1, NODE_COUNT)]
        group = cls([primary, *replicas], [])
        # A sentinel that starts later learns of the replicas at once, and not after ten seconds.
        await wait_until("replication", lambda: group.is_replicating(primary))
        sentinel_settings = (
            f"sentinel monitor {MASTER_NAME} 127.0.0.1 {primary.port} 2\n"
            f"sentinel down-after-milliseconds {MASTER_NAME} 1000\n"
            f"sentinel failover-timeout {MASTER_NAME} 5000\n"
        )
        for index in range(SENTINEL_COUNT):
            group.sentinels.append(await start_server(harness, f"sentinel-{index}", sentinel_settings, "--sentinel"))
        return group

    def get_settings(self) -> dict[str, object]:
        """The value of callward's `redis` key."""
        urls = [f"redis://127.0.0.1:{sentinel.port}" for sentinel in self.sentinels]
        return {"sentinel": {"urls": urls, "master": MASTER_NAME}}

    async def get_primary(self) -> Process:
        address = await run_command(self.sentinels[0], "sentinel", "get-master-addr-by-name", MASTER_NAME)
        return next(node for node in self.nodes if node.port == int(address.split()[1]))

    async def is_replicating(self, primary: Process) -> bool:
        return (await run_command(primary, "info", "replication")).count("state=online") == NODE_COUNT - 1

    async def wait_for_healthy_primary(self) -> Process:
        async def is_healthy() -> bool:
            return await self.is_replicating(await self.get_primary())

        await wait_until("a primary with all its replicas", is_healthy)
        return await self.get_primary()

    async def fail_over(self) -> None:
        """Disconnects the replicas and then kills the primary, so the new primary lacks the last writes."""
        primary = await self.wait_for_healthy_primary()
        replicas = [node for node in self.nodes if node is not primary]
        for replica in replicas:
            replica.child.send_signal(signal.SIGSTOP)
        await run_command(primary, "client", "kill", "type", "replica")
        await asyncio.sleep(REPLICATION_OUTAGE_SECONDS)
        primary.kill()
        for replica in replicas:
            replica.child.send_signal(signal.SIGCONT)

        async def has_new_primary() -> bool:
            return await self.get_primary() is not primary

        await wait_until("a failover", has_new_primary)
        await primary.restart()
