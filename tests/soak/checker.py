"""Checks the files of a soak run: `checker.py BINARY DIRECTORY`. Exits 1 if a check fails."""

import contextlib
import json
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tool_server import PLANTED

REPLICAS = ["steady", "restarted"]
# A run fails if one of these outcomes or faults never occurred, since it then tested too little.
EXPECTED_OUTCOMES = {
    "passed",
    "output_sanitization_failed",
    "rate_limit_exceeded",
    "store_unavailable",
    "tool_not_found",
    "unauthenticated",
    "upstream_error",
}
EXPECTED_FAULTS = {
    "delete_audit_logs",
    "fail_over_redis",
    "kill_redis",
    "kill_replica",
    "kill_upstream",
    "rotate_secret",
}
# The allowed increase from the second quarter of a run to the last. The first quarter is the warm-up.
ALLOWED_GROWTH = {"megabytes": 5, "descriptors": 10}

CheckResult = tuple[bool, str]


def contains_planted_value(content: bytes) -> bool:
    return any(number.encode() in content for number in PLANTED)


def read_json_lines(*paths: Path) -> Iterator[dict[str, Any]]:
    for path in paths:
        for line in path.read_bytes().splitlines():
            # A kill can tear a line. `audit verify` checks such lines.
            with contextlib.suppress(ValueError):
                yield json.loads(line)


def run_checks(binary: Path, directory: Path) -> Iterator[CheckResult]:
    answers, ledger = (
        list(read_json_lines(directory / "answers.jsonl")),
        list(read_json_lines(directory / "ledger.jsonl")),
    )
    logs = sorted(directory.glob("*-audit.jsonl"))

    outcomes = Counter(answer["outcome"] for answer in answers)
    yield outcomes.keys() >= EXPECTED_OUTCOMES, f"every expected outcome occurred: {dict(outcomes.most_common())}"

    faults = Counter(fault["name"] for fault in read_json_lines(directory / "faults.jsonl"))
    yield faults.keys() >= EXPECTED_FAULTS, f"every fault was injected: {dict(faults.most_common())}"

    outputs = [directory / f"{replica}.{kind}" for replica in REPLICAS for kind in ("log", "metrics")]
    spans, stored = directory / "spans.bin", list(directory.glob("redis-*/appendonlydir/*"))
    is_complete = b"callward.decision" in spans.read_bytes() and any(b"callward:" in it.read_bytes() for it in stored)
    yield is_complete, "there are spans and Redis keys to search"
    leaking_files = [
        path.name for path in [*outputs, *logs, spans, *stored] if contains_planted_value(path.read_bytes())
    ]
    leaks = sum(answer["has_planted"] for answer in answers)
    yield (
        not leaks and not leaking_files,
        f"no planted number leaked: in {leaks} of {len(answers)} answers, in files {leaking_files}",
    )

    orders = Counter(run["order"] for run in ledger if run["order"])
    repeated = sum(count > 1 for count in orders.values())
    yield bool(orders) and not repeated, f"no keyed call ran twice: {repeated} of {len(orders)} did"

    runs = Counter(run["request_id"] for run in ledger)
    resent = sum(count > 1 for count in runs.values())
    yield not resent, f"no request was sent twice: {resent} of {len(runs)} were"

    refused_ids = [answer["request_id"] for answer in answers if answer["executed"] == "no"]
    executed_count = sum(request_id in runs for request_id in refused_ids)
    yield not executed_count, f"no call with `executed: no` ran: {executed_count} of {len(refused_ids)} did"

    records = Counter(record["request_id"] for record in read_json_lines(*logs) if "decision" in record)
    unrecorded = sum(records[answer["request_id"]] != 1 for answer in answers)
    yield not unrecorded, f"every answer has one record: {unrecorded} of {len(answers)} have not"

    for replica in REPLICAS:
        command = [str(binary), "audit", "verify", "-c", f"{replica}.yaml", "--checkpoint", f"{replica}.log"]
        verify = subprocess.run(command, cwd=directory, capture_output=True)
        yield verify.returncode == 0, f"the log of `{replica}` verifies: exit code {verify.returncode}"

    samples = list(read_json_lines(directory / "samples.jsonl"))
    quarter = len(samples) // 4
    for name, allowed in ALLOWED_GROWTH.items():
        quarters = [statistics.median(each[name] for each in samples[n * quarter :][:quarter]) for n in range(4)]
        yield quarters[3] <= quarters[1] + allowed, f"{name} are flat: {[round(q, 1) for q in quarters]} by quarter"


def check_run(binary: Path, directory: Path) -> int:
    results = list(run_checks(binary.resolve(), directory))
    for is_passed, text in results:
        print("ok    " if is_passed else "FAILED", text)
    return int(not all(is_passed for is_passed, _ in results))


if __name__ == "__main__":
    sys.exit(check_run(Path(sys.argv[1]), Path(sys.argv[2])))
