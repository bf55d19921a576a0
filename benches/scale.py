"""Measures callward with many users and many rules, and the commands that read large files."""

import json
import os
import signal
import subprocess
import time

from harness import CALLWARD, INPUT_SCHEMA, RULE, Harness, Proxy, build_call, build_tool_list, create_tokens, write_file
from results import KB, build_text_result, generate_ledger_json

# A load with `tokens_once` ends after its last token, so this duration is only an upper bound.
MAX_LOAD_SECONDS = 3600


def measure_users(proxy: Proxy) -> None:
    """Prints the CPU time of a call with many distinct tokens, on their first use and on their second."""
    baseline_cpu_us = proxy.measure_load(build_call(), 2)["cpu_us"]
    print(f"\n{'tokens':42}{'CPU µs':>9}{'ratio':>8}{'peak MB':>9}\n{'200 RS256, known':42}{baseline_cpu_us:9.1f}")
    for algorithm, user_count, use_count in (("RS256", 5000, 2), ("EdDSA", 100_000, 2), ("EdDSA", 1_000_000, 1)):
        create_tokens("many.txt", algorithm, user_count, batch=user_count)
        for use in ("first", "second")[:use_count]:
            cpu_us = proxy.measure_load(
                build_call().with_changes(tokens="many.txt", tokens_once=True), MAX_LOAD_SECONDS
            )["cpu_us"]
            label = f"{user_count:,} users, {algorithm}, {use} use"
            print(
                f"{label:42}{cpu_us:9.1f}{cpu_us / baseline_cpu_us:8.2f}{proxy.get_peak_memory_mb():9.0f}",
                flush=True,
            )


def get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def measure_commands(proxy: Proxy) -> None:
    """Times the commands on the audit log from `measure_users`, with `jq` on the same files as the baseline."""
    audit_log = f"../{proxy.port}.jsonl"
    config_options = ["-c", f"{proxy.port}.yaml"]
    write_file(
        "results.jsonl",
        (json.dumps(build_text_result(generate_ledger_json(64 * KB)), ensure_ascii=False) + "\n") * 1000,
    )
    commands = {
        "jq, one user": (["jq", "-c", 'select(.user == "user-7")'], audit_log),
        "audit verify": ([CALLWARD, "audit", "verify", *config_options], audit_log),
        "audit search --user": ([CALLWARD, "audit", "search", "--user", "user-7", *config_options], audit_log),
        "audit report": ([CALLWARD, "audit", "report", *config_options], audit_log),
        "jq, 1,000 results": (["jq", "-c", "."], "results.jsonl"),
        "scan --lines": ([CALLWARD, "scan", "--lines"], "results.jsonl"),
    }
    print(f"\n{'command':42}{'CPU s':>9}{'file MB':>9}")
    for name, (command, input_path) in commands.items():
        start_seconds = get_child_cpu_seconds()
        subprocess.run([*command, input_path], stdout=subprocess.DEVNULL, check=True)
        cpu_seconds = get_child_cpu_seconds() - start_seconds
        print(f"{name:42}{cpu_seconds:9.2f}{os.path.getsize(input_path) / 1e6:9.0f}", flush=True)


def measure_rules(harness: Harness) -> None:
    """Prints the CPU time of a start and of a reload, by the number of rules in the policy."""
    print(f"\n{'rules, each with a condition':42}{'start ms':>9}{'reload ms':>11}")
    for rule_count in (1, 1000, 10_000):
        rules = {f"tool_{index}": RULE | {"when": f"args.limit < {index}"} for index in range(rule_count)}
        write_file("policy.yaml", {"tools": rules})
        proxy = harness.start_callward({"mcp": {"url": f"{harness.upstream}/mcp"}})
        startup_seconds = proxy.get_cpu_seconds()
        proxy.process.send_signal(signal.SIGHUP)
        while "reloaded" not in proxy.read_log() and proxy.process.poll() is None:
            time.sleep(0.01)
        reload_seconds = proxy.get_cpu_seconds() - startup_seconds
        print(f"{rule_count:<42,}{1000 * startup_seconds:9.0f}{1000 * reload_seconds:11.0f}", flush=True)
        proxy.process.kill()


def measure_scalability() -> None:
    write_file("policy.yaml", {"tools": {"lookup": RULE}})
    with Harness(
        {"lookup": build_text_result(generate_ledger_json(KB)), "/mcp": build_tool_list({"lookup": INPUT_SCHEMA})}
    ) as harness:
        proxy = harness.start_callward({"mcp": {"url": f"{harness.upstream}/mcp"}})
        measure_users(proxy)
        proxy.process.terminate()
        proxy.process.wait()
        measure_commands(proxy)
        measure_rules(harness)
