"""Generates the tool results for the benchmarks. They are deterministic, and contain nothing that the scanner flags."""

import json
import pathlib
import random
from typing import Any

# Every result ends with this marker, so that a refusal or a truncated response is never counted as a call.
END_MARKER = "end-of-result"
REPOSITORY_ROOT = pathlib.Path(__file__).resolve().parent.parent
KB = 1024


def generate_ledger_rows(min_length: int) -> list[dict[str, Any]]:
    """Returns ledger entries with many digits, whose JSON has at least `min_length` characters."""
    rng = random.Random(1)
    rows = []
    length = 0
    while length < min_length:
        row = {
            "order_no": f"SO{rng.randrange(10**11, 10**12)}",
            "booked": f"2026-0{rng.randint(1, 9)}-1{rng.randint(0, 9)}T09:30:00Z",
            "amount": rng.randrange(10**7) / 100,
            "memo": rng.choice(["差旅报销", "office supplies", "工资发放", "quarterly fee"]),
        }
        rows.append(row)
        length += len(json.dumps(row)) + len(", ")
    return rows


def generate_ledger_json(min_length: int) -> str:
    return json.dumps(generate_ledger_rows(min_length), ensure_ascii=False)


def generate_csv(min_length: int) -> str:
    rng = random.Random(2)
    text = "date,store,sku,quantity,unit_price,total,invoice\n"
    while len(text) < min_length:
        quantity, price = rng.randint(1, 40), rng.randrange(100, 90_000) / 100
        text += f"2026-11-{rng.randint(10, 30)},{rng.randint(1, 300)},{rng.randrange(10**7, 10**8)},"
        text += f"{quantity},{price:.2f},{quantity * price:.2f},INV-{rng.randrange(10**9, 10**10)}\n"
    return text


def concatenate_files(pattern: str, length: int) -> str:
    """Concatenates the repository's files that match the glob `pattern`, repeated or truncated to `length`."""
    text = "".join(path.read_text() for path in sorted(REPOSITORY_ROOT.glob(pattern)))
    if not text:
        raise SystemExit(f"no file in {REPOSITORY_ROOT} matches {pattern}")
    return (text * (length // len(text) + 1))[:length]


def build_text_result(text: str) -> dict[str, Any]:
    return {"resultType": "complete", "content": [{"type": "text", "text": text}, {"type": "text", "text": END_MARKER}]}


def build_comparison_workloads() -> dict[str, dict[str, Any]]:
    """Returns the tool result for each workload on which the proxies are compared."""
    return {
        "1 KB ledger": build_text_result(generate_ledger_json(KB)),
        "64 KB ledger": build_text_result(generate_ledger_json(64 * KB)),
        "64 KB prose": build_text_result(concatenate_files("LICENSE", 64 * KB)),
        "64 KB code": build_text_result(concatenate_files("src/pipeline/**/*.rs", 64 * KB)),
        "64 KB CSV": build_text_result(generate_csv(64 * KB)),
        "64 KB structured": {"structuredContent": {"rows": generate_ledger_rows(64 * KB)}} | build_text_result(""),
    }
