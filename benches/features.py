"""Measures the CPU time of one request with each feature, and its ratio to a plain call in the same run."""

import json
import statistics
from typing import Any, NamedTuple

from harness import (
    ARGUMENTS,
    DRIVER,
    INPUT_SCHEMA,
    OTHER_CORE,
    PLAIN_HEADERS,
    RULE,
    Harness,
    Load,
    Proxy,
    build_call,
    build_request,
    build_tool_list,
    create_tokens,
    write_file,
)
from results import END_MARKER, KB, build_text_result, concatenate_files, generate_ledger_json, generate_ledger_rows

LARGE_TOOL_COUNT = 1000
BASELINE_CASE = "plain call, 1 KB"
ROW_SCHEMA = {
    "type": "object",
    "properties": {
        "order_no": {"type": "string"},
        "booked": {"type": "string"},
        "amount": {"type": "number"},
        "memo": {"type": "string"},
    },
}
UPLOAD_SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "rows": {"type": "array", "items": ROW_SCHEMA}},
}


class Case(NamedTuple):
    proxy: Proxy
    load: Load


def start_harness() -> Harness:
    """Writes the policy and the tool spec, and starts a tool server with a result for every case."""
    small_result = build_text_result(generate_ledger_json(KB))
    rest_result = {"rows": generate_ledger_rows(KB // 2), "note": END_MARKER}
    text_with_cards = "".join(
        f"Customer {index} paid with the card 4111 1111 1111 1111 on a Tuesday. " + "Nothing else. " * 13
        for index in range(256)
    )
    results = {
        "lookup": small_result,
        "own": small_result,
        "write": small_result,
        "upload": small_result,
        "large": build_text_result(generate_ledger_json(1024 * KB)),
        "masked": build_text_result(generate_ledger_json(KB) + " card 4111111111111111"),
        "masked_large": build_text_result(text_with_cards),
        "leak": build_text_result(generate_ledger_json(KB) + " card 4111111111111111"),
    }
    rules = {name: RULE for name in [*results, "tool_*"]} | {
        "own": RULE | {"when": "args.account in token.accounts"},
        "write": RULE | {"read_only": False},
        "masked": RULE | {"output": {"action": "mask"}},
        "masked_large": RULE | {"output": {"action": "mask"}},
    }
    write_file("policy.yaml", {"tools": rules})
    write_file(
        "spec.json",
        {
            "mcp_version": "1.0.0",
            "tool_id": "lookup",
            "name": "lookup",
            "description": "Lists entries.",
            "input_schema": INPUT_SCHEMA,
        },
    )
    tool_lists = {
        "/mcp": build_tool_list({name: UPLOAD_SCHEMA if name == "upload" else INPUT_SCHEMA for name in results}),
        "/many": build_tool_list({f"tool_{index}": INPUT_SCHEMA for index in range(LARGE_TOOL_COUNT)}),
    }
    return Harness(
        results
        | tool_lists
        | {"/api/invoke": {"result": rest_result}, "/api/call": rest_result, "/api/lookup": rest_result}
    )


def build_upstreams(harness: Harness) -> dict[str, Any]:
    api = {"url": f"{harness.upstream}/api", "specs": ["spec.json"]}
    route = {"request": "POST /lookup?account={args.account}", "body": {"user": "{token.sub}", "since": "{args.since}"}}
    return {name: {"url": f"{harness.upstream}/{name}"} for name in ("mcp", "sse", "many")} | {
        "stdio": {"kind": "stdio", "command": [*OTHER_CORE, DRIVER, "stdio"], "process": "shared"},
        "invoke": api | {"kind": "invoke"},
        "call": api | {"kind": "call"},
        "rest": api | {"kind": "rest", "routes": {"lookup": route}},
    }


def build_json_load(body: object, path: str = "/mcp") -> Load:
    return Load(json.dumps(body), PLAIN_HEADERS, path)


def build_cases(harness: Harness, redis: Proxy) -> dict[str, Case]:
    """Starts the callward processes, and returns the process and the load for each feature."""
    session_call = build_json_load(
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "lookup", "arguments": ARGUMENTS}}
    )
    create_tokens("owners.txt", "RS256", 200, accounts=["A-7", "A-1042"])
    loads = {
        BASELINE_CASE: build_call(),
        "reply as SSE": build_call().with_changes(path="/sse"),
        "in a session": session_call.with_changes(session=True),
        "HTTP/2": build_call().with_changes(http2=True),
        "new connection for each call": build_call().with_changes(reconnect=True),
        "`when` condition": build_call("own").with_changes(tokens="owners.txt"),
        "tool that is not `read_only`": build_call("write"),
        "idempotency key": build_call("write").with_changes(keyed=True),
        "`/mcp/invoke`": build_json_load({"tool_id": "lookup", "arguments": ARGUMENTS}, "/mcp/invoke"),
        "`/mcp/call`": build_json_load({"tool": "mcp", "function": "lookup", "parameters": ARGUMENTS}, "/mcp/call"),
        **{
            f"`{kind}` upstream": build_call().with_changes(path=f"/{kind}")
            for kind in ("stdio", "invoke", "call", "rest")
        },
        "one value masked": build_call("masked"),
        "256 values masked in 64 KB": build_call("masked_large"),
        "result blocked": build_call("leak").with_changes(expect="output_sanitization_failed"),
        "arguments refused": build_call(arguments={"account": 7}).with_changes(expect="schema_validation_failed"),
        "64 KB of text as an argument": build_call("upload", {"text": concatenate_files("LICENSE", 64 * KB)}),
        "64 KB of rows as an argument": build_call("upload", {"rows": generate_ledger_rows(64 * KB)}),
        "1 MB result": build_call("large"),
        f"`tools/list` of {LARGE_TOOL_COUNT:,} tools": build_request("tools/list").with_changes(
            path="/many", expect=f"tool_{LARGE_TOOL_COUNT - 1}"
        ),
    }
    upstreams = build_upstreams(harness)
    embedded_store_proxy = harness.start_callward(upstreams)
    redis_store_proxy = harness.start_callward(upstreams, redis)
    return {name: Case(embedded_store_proxy, load) for name, load in loads.items()} | {
        "limits in Redis": Case(redis_store_proxy, build_call()),
        "idempotency key in Redis": Case(redis_store_proxy, loads["idempotency key"]),
        "one worker on two cores": Case(harness.start_callward(upstreams, pinned=False), build_call()),
        "two workers on two cores": Case(harness.start_callward(upstreams, workers=2, pinned=False), build_call()),
    }


def measure_features(round_count: int, seconds: float, name_filter: str) -> None:
    """Measures the baseline and every case whose name contains `name_filter`, and prints the medians."""
    with start_harness() as harness:
        redis = harness.start_redis()
        cases = {
            name: case
            for name, case in build_cases(harness, redis).items()
            if name == BASELINE_CASE or name_filter in name
        }
        proxy_cpu_samples: dict[str, list[float]] = {name: [] for name in cases}
        redis_cpu_samples: dict[str, list[float]] = {name: [] for name in cases}
        call_counts = {case.proxy: 0.0 for case in cases.values()}
        for round_index in range(1 + round_count):
            for name, case in cases.items():
                redis_start_seconds = redis.get_cpu_seconds()
                metrics = case.proxy.measure_load(case.load, seconds)
                call_counts[case.proxy] += metrics["calls"]
                # The first round only warms the caches.
                if round_index > 0:
                    proxy_cpu_samples[name].append(metrics["cpu_us"])
                    redis_cpu_samples[name].append(
                        1e6 * (redis.get_cpu_seconds() - redis_start_seconds) / metrics["calls"]
                    )
        harness.verify_audit_and_traces(call_counts)
    baseline_cpu_us = statistics.median(proxy_cpu_samples[BASELINE_CASE])
    print(f"\n{'feature':34}{'CPU µs':>9}{'ratio':>8}{'in Redis µs':>13}")
    for name in cases:
        cpu_us = statistics.median(proxy_cpu_samples[name])
        redis_column = f"{statistics.median(redis_cpu_samples[name]):13.1f}" if "Redis" in name else ""
        print(f"{name:34}{cpu_us:9.1f}{cpu_us / baseline_cpu_us:8.2f}{redis_column}")
