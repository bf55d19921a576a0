#!/usr/bin/env python3
"""Scores `callward scan --lines` on a generated corpus.

A positive document counts as found only if each kind in it is reported and no number in it
survives in the masked text. A clean document with any finding is a false alarm.
"""

from __future__ import annotations

import argparse
import base64
import json
import re
import subprocess
import unicodedata
from collections import Counter
from typing import Any

from make_corpus import generate


def readable(masked: str, family: str) -> str:
    """What a reader could still get out of `masked`, without separators."""
    if family == "pos/base64":
        encoded = max(re.findall(r"[A-Za-z0-9+/]+", masked), key=len)
        masked = base64.b64decode(encoded + "==").decode()
    masked = re.sub(r"\\+u([0-9a-f]{4})", lambda escape: chr(int(escape[1], 16)), masked)
    return re.sub(r"[ \-\u200b-\u200d\u2060\ufeff]", "", unicodedata.normalize("NFKC", masked).upper())


def is_right(row: dict[str, Any], verdict: dict[str, Any]) -> bool:
    kinds = {finding["kind"] for finding in verdict["findings"]}
    if not row["expect"]:
        return not kinds
    left = readable(verdict["masked"], row["family"]) if verdict["masked"] else ""
    return all(number["kind"] in kinds and number["value"] not in left for number in row["expect"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("callward", help="the binary")
    parser.add_argument("wording", help="the name of a file in wording/, without .json")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--n", type=int, default=20000)
    parser.add_argument("--errors", action="store_true", help="print them; the wording is then no longer held out")
    args = parser.parse_args()
    rows = list(generate(args.wording, args.seed, args.n))
    lines = "".join(row["json"] + "\n" for row in rows).encode()
    done = subprocess.run([args.callward, "scan", "--lines"], input=lines, stdout=subprocess.PIPE, check=False)
    total: Counter[str] = Counter()
    wrong: Counter[str] = Counter()
    for row, line in zip(rows, done.stdout.splitlines(), strict=True):
        side = row["family"][:3]
        total[side] += 1
        if not is_right(row, json.loads(line)):
            wrong[side] += 1
            if args.errors:
                print(row["family"], row["json"])
    print(f"recall {1 - wrong['pos'] / total['pos']:.2%} ({wrong['pos']} of {total['pos']} missed)")
    print(f"false alarms {wrong['neg'] / total['neg']:.2%} ({wrong['neg']} of {total['neg']})")


if __name__ == "__main__":
    main()
