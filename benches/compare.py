"""Compares callward with HAProxy and Envoy on the same tool call, in interleaved rounds."""

import statistics
import string
from typing import Any, NamedTuple

from harness import (
    INPUT_SCHEMA,
    PROXY_CORE,
    RULE,
    Harness,
    Proxy,
    build_call,
    build_tool_list,
    find_free_port,
    write_file,
)
from results import REPOSITORY_ROOT

ENVOY = str(REPOSITORY_ROOT / "target/bench/envoy/bin/envoy")
WARM_UP_SECONDS = 0.3


class Metrics(NamedTuple):
    # The proxy's CPU time for one call, under concurrent load.
    cpu_us: float
    # The median latency of a call on a single connection.
    round_trip_us: float
    peak_mb: float


MetricsByProxy = dict[str, Metrics]


def start_reference_proxy(harness: Harness, template_name: str, command: list[str]) -> Proxy:
    """Renders the configuration `template_name` from `benches/peers`, and runs `command` with it as last argument."""
    port = find_free_port()
    template = string.Template((REPOSITORY_ROOT / "benches/peers" / template_name).read_text())
    write_file(template_name, template.substitute(port=port, upstream=harness.upstream_port))
    return harness.start_process([*PROXY_CORE, *command, template_name], port)


def measure_proxies(tool_result: dict[str, Any], round_count: int, seconds: float) -> MetricsByProxy:
    """Returns each proxy's median metrics over `round_count` rounds of calls that return `tool_result`."""
    write_file("policy.yaml", {"tools": {"lookup": RULE}})
    with Harness({"lookup": tool_result, "/mcp": build_tool_list({"lookup": INPUT_SCHEMA})}) as harness:
        upstreams = {"mcp": {"url": f"{harness.upstream}/mcp"}}
        envoy_command = [ENVOY, "--concurrency", "1", "--disable-hot-restart", "-l", "error", "-c"]
        proxies = {
            "HAProxy": start_reference_proxy(harness, "haproxy.cfg", ["haproxy", "-f"]),
            "Envoy": start_reference_proxy(harness, "envoy.yaml", envoy_command),
            "callward": harness.start_callward(upstreams),
            "callward, Redis": harness.start_callward(upstreams, harness.start_redis()),
        }
        call_counts = {proxy: proxy.measure_load(build_call(), WARM_UP_SECONDS)["calls"] for proxy in proxies.values()}
        samples_by_proxy: dict[str, list[Metrics]] = {name: [] for name in proxies}
        for _ in range(round_count):
            for name, proxy in proxies.items():
                concurrent = proxy.measure_load(build_call(), seconds)
                sequential = proxy.measure_load(build_call().with_changes(connections=1), seconds / 4)
                call_counts[proxy] += concurrent["calls"] + sequential["calls"]
                samples_by_proxy[name].append(
                    Metrics(concurrent["cpu_us"], sequential["p50_us"], proxy.get_peak_memory_mb())
                )
        callward_proxies = [proxy for name, proxy in proxies.items() if name.startswith("callward")]
        harness.verify_audit_and_traces({proxy: call_counts[proxy] for proxy in callward_proxies})
    return {name: compute_medians(samples) for name, samples in samples_by_proxy.items()}


def compute_medians(samples: list[Metrics]) -> Metrics:
    return Metrics(*(statistics.median(values) for values in zip(*samples, strict=True)))


def print_comparison(workload: str, metrics_by_proxy: MetricsByProxy) -> None:
    """Prints each metric with its ratio to Envoy's. The round-trip ratio compares the latency added to HAProxy's."""
    envoy = metrics_by_proxy["Envoy"]
    baseline_us = metrics_by_proxy["HAProxy"].round_trip_us
    print(f"\n{workload:18}{'CPU µs':>8}{'ratio':>7}{'round trip µs':>15}{'ratio':>7}{'peak MB':>9}{'ratio':>7}")
    for name, metrics in metrics_by_proxy.items():
        latency_ratio = (metrics.round_trip_us - baseline_us) / (envoy.round_trip_us - baseline_us)
        print(
            f"{name:18}{metrics.cpu_us:8.1f}{metrics.cpu_us / envoy.cpu_us:7.2f}"
            f"{metrics.round_trip_us:15.0f}{latency_ratio:7.2f}"
            f"{metrics.peak_mb:9.1f}{metrics.peak_mb / envoy.peak_mb:7.2f}",
            flush=True,
        )
