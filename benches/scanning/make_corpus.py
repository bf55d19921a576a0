#!/usr/bin/env python3
"""Seeded corpus of JSON tool results for measuring a personal-number scanner.

The data is SYNTHETIC and LABELLED BY CONSTRUCTION: every value is drawn at random (any
match with an issued number is chance), and no scanner took part in labelling.

Each output line is {"id", "family", "json", "expect"}. "json" is the exact raw JSON text
of one tool result. "expect" lists {"kind", "value"}; values are canonical (ASCII, upper
case, no separators, no +86). Families "pos/..." hold numbers to find, "neg/..." hold none.
Negatives are not filtered by checksum, so about a tenth pass Luhn, as real ones do.

Left out as undecidable: an unlabelled 9-digit SSN or 15-digit ID, an unlabelled business
number that could be a valid card or mobile, and a personal number under a misleading label.
"""

from __future__ import annotations

import argparse
import base64
import json
import random
import string
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

ID, CARD, MOBILE, SSN, IBAN = KINDS = ("cn_resident_id", "payment_card", "cn_mobile", "us_ssn", "iban")
CN_KINDS = (ID, CARD, MOBILE)

REGIONS = [
    "110105",
    "120101",
    "130102",
    "140105",
    "150102",
    "210102",
    "220104",
    "230103",
    "310115",
    "320106",
    "330106",
    "340104",
    "350203",
    "360102",
    "370202",
    "410105",
    "420106",
    "430104",
    "440305",
    "450103",
    "460106",
    "500103",
    "510107",
    "520102",
    "530102",
    "540102",
    "610113",
    "620102",
    "630102",
    "640104",
    "650102",
]
MOBILE_PREFIXES = [
    *range(130, 140),
    147,
    150,
    151,
    152,
    153,
    *range(155, 160),
    166,
    170,
    171,
    173,
    *range(175, 179),
    *range(180, 190),
    191,
    193,
    195,
    198,
    199,
]
# (lowest prefix, highest prefix, length). UnionPay repeats because it dominates in China.
NETWORKS = [
    (620, 629, 16),
    (620, 629, 19),
    (621, 623, 19),
    (620, 629, 17),
    (620, 629, 18),
    (8100, 8171, 16),
    (4, 4, 16),
    (4, 4, 16),
    (4, 4, 13),
    (4, 4, 19),
    (51, 55, 16),
    (2221, 2720, 16),
    (34, 34, 15),
    (37, 37, 15),
    (3528, 3589, 16),
    (36, 36, 14),
    (300, 305, 14),
    (6011, 6011, 16),
    (65, 65, 16),
    (2200, 2204, 16),
    (6759, 6759, 16),
    (95588, 95588, 19),
    (95599, 95599, 19),
]
IBAN_SHAPES = {"DE": (0, 18), "GB": (4, 14), "FR": (0, 23), "NL": (4, 10), "CH": (0, 17), "AE": (0, 19)}


def luhn_digit(body: str) -> str:
    total = sum(sum(divmod(int(c) * (2 - i % 2), 10)) for i, c in enumerate(reversed(body)))
    return str(-total % 10)


def id_digit(body: str) -> str:
    return "10X98765432"[sum(int(c) << (17 - i) for i, c in enumerate(body)) % 11]


def group(kind: str, value: str, sep: str) -> str:
    """The value in the groups that people print it in."""
    sizes = {ID: (6, 8, 4), MOBILE: (3, 4, 4), SSN: (3, 2, 4)}.get(kind, (4,) * 9)
    if kind == CARD and len(value) in (14, 15):
        sizes = (4, 6, 5)
    parts = (value[sum(sizes[:i]) : sum(sizes[: i + 1])] for i in range(len(sizes)))
    return sep.join(filter(None, parts))


def dump(value: Any, escape: bool = False) -> str:
    return json.dumps(value, ensure_ascii=escape)


def mcp_text(text: str) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": text}], "isError": False}


def table(rows: Sequence[dict[str, Any]], markdown: bool) -> str:
    lines = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    if not markdown:
        return "\n".join(",".join(line) for line in lines)
    lines.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@dataclass(frozen=True)
class Vocab:
    """All wording that differs between sets. Keys are a kind, a negative's topic, or "any".

    A layout is [head, row, joint, tail], in which @k is the field name, @v the value and @n a small number.
    """

    fields: dict[str, list[str]]
    english: dict[str, list[str]]
    chinese: dict[str, list[str]]
    layouts: list[list[str]]


class Doc(random.Random):
    """The random source for one document; it records each personal number it hands out."""

    vocab: Vocab
    expect: list[dict[str, str]]

    def digits(self, n: int, alphabet: str = string.digits) -> str:
        return "".join(self.choices(alphabet, k=n))

    def number(self, n: int) -> str:
        return str(self.randrange(10 ** (n - 1), 10**n))

    def moment(self) -> datetime:
        return datetime.fromtimestamp(self.uniform(1.42e9, 1.8e9), UTC)

    def valid(self, kind: str) -> str:
        if kind == ID:
            born = date(1940, 1, 1) + timedelta(self.randrange(30000))
            body = f"{self.choice(REGIONS)}{born:%Y%m%d}{self.digits(3)}"
            return body + id_digit(body)
        if kind == CARD:
            low, high, length = self.choice(NETWORKS)
            body = (str(self.randint(low, high)) + self.digits(19))[: length - 1]
            return body + luhn_digit(body)
        if kind == MOBILE:
            return f"{self.choice(MOBILE_PREFIXES)}{self.digits(8)}"
        if kind == SSN:
            area = self.choice([a for a in range(1, 900) if a != 666])
            return f"{area:03}{self.randint(1, 99):02}{self.randint(1, 9999):04}"
        country, (letters, digits) = self.choice(list(IBAN_SHAPES.items()))
        bban = self.digits(letters, string.ascii_uppercase) + self.digits(digits)
        check = 98 - int("".join(str(int(c, 36)) for c in f"{bban}{country}00")) % 97
        return f"{country}{check:02}{bban}"

    def secret(self, kind: str, value: str = "") -> str:
        """A number the scanner must find, in its everyday written form."""
        value = value or self.valid(kind)
        self.expect.append({"kind": kind, "value": value})
        return group(SSN, value, "-") if kind == SSN else value

    def field(self, topic: str) -> str:
        return self.choice(self.vocab.fields[topic])

    def sentence(self, topic: str, text: object, language: str = "") -> str:
        templates: dict[str, list[str]] = getattr(self.vocab, language or self.choice(["english", "chinese"]))
        return self.choice(templates[topic]).format(text)

    def hint(self, kind: str) -> str:
        """The topic to label a self-evident number with: its kind, or (30%) nothing telling."""
        return "any" if self.random() < 0.3 else kind

    def record(self, key: str, value: Any) -> dict[str, Any]:
        return {"status": self.choice(["ok", "pending"]), key: value, "seq": self.randrange(1000)}

    def place(self, topic: str, text: str) -> dict[str, Any]:
        """The text either as a field or inside a sentence."""
        if self.random() < 0.5:
            return self.record(self.field(topic), text)
        return self.record(self.field("any"), self.sentence(topic, text))

    def laid_out(self, topic: str, values: Sequence[object]) -> str:
        """The values in one of the layouts: as the result itself if that makes JSON (half the time), else as text."""
        head, row, joint, tail = self.choice(self.vocab.layouts)
        rows = (row.replace("@v", str(value)).replace("@n", str(self.randrange(1, 99))) for value in values)
        text = (head + joint.join(rows) + tail).replace("@k", self.field(topic))
        try:
            return dump(json.loads(text) if self.random() < 0.5 else mcp_text(text))
        except ValueError:
            return dump(mcp_text(text))


Family = Callable[[Doc], str]


def written(style: Callable[[Doc, str, str], str], kinds: Sequence[str] = KINDS) -> Family:
    """A family that restyles one number and puts it in a field or a sentence."""

    def family(d: Doc) -> str:
        kind = d.choice(kinds)
        return dump(d.place(d.hint(kind), style(d, kind, d.secret(kind))))

    return family


def carried(carrier: Callable[[Doc, str, str], Any], kinds: Sequence[str] = KINDS) -> Family:
    """A family that puts one plainly written number in the JSON value that `carrier` builds."""

    def family(d: Doc) -> str:
        kind = d.choice(kinds)
        return dump(carrier(d, d.hint(kind), d.secret(kind)))

    return family


def grouped(d: Doc, kind: str, text: str) -> str:
    return text if kind == SSN else group(kind, text, d.choice(" \u00a0" if kind == IBAN else " -\u00a0"))


def full_width(_d: Doc, _kind: str, text: str) -> str:
    return "".join(chr(ord(c) + 0xFEE0) for c in text)


def zero_width(d: Doc, _kind: str, text: str) -> str:
    cut = d.randrange(1, len(text))
    return text[:cut] + d.choice("\u200b\u200c\u200d\u2060\ufeff") + text[cut:]


def country_code(d: Doc, kind: str, text: str) -> str:
    prefix = d.choice(["+86", "+86 ", "+86-", "0086", "0086 ", "(+86) ", "86-"])
    return prefix + group(kind, text, d.choice(["", "", " "]))


def with_expiry(d: Doc, kind: str, text: str) -> str:
    tail = d.choice([" {:02}/{} {}", " {:02}{} {}", "|{:02}|{}|{}", " {:02} {} {}"])
    return group(kind, text, d.choice(["", " "])) + tail.format(d.randint(1, 12), d.randint(26, 34), d.digits(3))


def escaped(d: Doc) -> str:
    kind = d.choice(KINDS)
    text = d.secret(kind)
    raw = dump(d.place(d.hint(kind), text), escape=True)
    return raw.replace(text, "".join(f"\\u{ord(c):04x}" if d.random() < 0.5 else c for c in text))


def json_number(d: Doc) -> str:
    kind = d.choice(CN_KINDS)
    while not (value := d.valid(kind)).isdigit():
        pass
    return dump(d.record(d.field(kind), int(d.secret(kind, value))))


def lower_x(d: Doc) -> str:
    while not (value := d.valid(ID)).endswith("X"):
        pass
    return dump(d.place(d.hint(ID), d.secret(ID, value).lower()))


def legacy_id(d: Doc) -> str:
    while (value := d.valid(ID))[6:8] != "19":
        pass
    return dump(d.place(ID, d.secret(ID, value[:6] + value[8:17])))


def tabular(markdown: bool) -> Family:
    def family(d: Doc) -> str:
        kind = d.choice(KINDS)
        order, key = d.field("order"), d.field(d.hint(kind))
        rows = [{order: order_number(d), key: d.secret(kind), "qty": d.randrange(99)} for _ in range(d.randint(1, 4))]
        return dump(mcp_text(table(rows, markdown)))

    return family


def layout(d: Doc) -> str:
    kind = d.choice(KINDS)
    values = [d.secret(kind) for _ in range(d.randint(1, 4))]
    if kind == SSN and d.random() < 0.5:
        return d.laid_out(SSN, [value.replace("-", "") for value in values])
    return d.laid_out(d.hint(kind), values)


def encoded(d: Doc, topic: str, text: str) -> dict[str, Any]:
    plain = d.choice([d.sentence(topic, text), dump(d.record(d.field(topic), text))])
    return d.record(d.field("any"), base64.b64encode(plain.encode()).decode())


POSITIVES: dict[str, Family] = {
    "field": carried(lambda d, t, v: d.record(d.field(t), v)),
    "prose_en": carried(lambda d, t, v: mcp_text(d.sentence(t, v, "english"))),
    "prose_zh": carried(lambda d, t, v: mcp_text(d.sentence(t, v, "chinese"))),
    "beside_order": carried(lambda d, t, v: mcp_text(d.sentence("order", order_number(d)) + " " + d.sentence(t, v))),
    "object_key": carried(lambda d, t, v: {d.field("any"): {v: {"active": True}}}),
    "url_query": carried(lambda d, t, v: {"url": "https://api.example.com/q?" + urlencode({d.field(t): v, "p": 1})}),
    "nested_json": carried(lambda d, t, v: mcp_text(dump(d.place(t, v)))),
    "nested_unicode": carried(lambda d, t, v: mcp_text(dump([d.sentence(t, v, "chinese")], escape=True))),
    "nested_newline": carried(lambda d, t, v: mcp_text(dump([d.field(t) + d.choice([":\n", "\t", "\r\n"]) + v]))),
    "grouped": written(grouped),
    "full_width": written(full_width, CN_KINDS),
    "zero_width": written(zero_width),
    "country_code": written(country_code, [MOBILE]),
    "card_expiry": written(with_expiry, [CARD]),
    "bare_ssn": lambda d: dump(d.place(SSN, d.secret(SSN).replace("-", d.choice(["", " "])))),
    "escaped": escaped,
    "json_number": json_number,
    "lower_x": lower_x,
    "legacy_id": legacy_id,
    "csv": tabular(markdown=False),
    "markdown": tabular(markdown=True),
    "layout": layout,
    "base64": carried(encoded),
}


def order_number(d: Doc) -> str:
    return d.choice(
        [
            d.number(d.randint(12, 19)),
            d.number(16),
            f"{d.moment():%Y%m%d}{d.digits(d.randint(8, 20))}",
            f"{d.number(3)}-{d.digits(7)}-{d.digits(7)}",
            f"SO{d.digits(16)}",
        ]
    )


def snowflake(d: Doc) -> int:
    epoch_ms = d.choice([1288834974657, 1288834974657, 1388534400000, 0])
    return (int(d.moment().timestamp() * 1000) - epoch_ms) << 22 | d.getrandbits(22)


def imei(d: Doc) -> str:
    body = d.choice(["35", "35", "86", "86", "01", "49"]) + d.digits(12)
    return body + luhn_digit(body)


def ean(d: Doc) -> str:
    body = d.choice(["978", "979", "690", "693", "400", "426", "450", "490", "501"]) + d.digits(9)
    return body + str(-sum(int(c) * (1 + 2 * (i % 2)) for i, c in enumerate(body)) % 10)


def credit_code(d: Doc) -> str:
    alphabet = "0123456789ABCDEFGHJKLMNPQRTUWXY"
    org = d.choice([d.digits(8), "MA" + d.digits(6, alphabet)])
    org += "0123456789X"[-sum(int(c, 36) * w for c, w in zip(org, (3, 7, 9, 10, 5, 8, 4, 2), strict=True)) % 11]
    body = d.choice(["91", "91", "91", "92", "11", "12", "51", "52"]) + d.choice(REGIONS) + org
    return body + alphabet[-sum(alphabet.index(c) * 3**i for i, c in enumerate(body)) % 31]


def masked(d: Doc) -> str:
    kind = d.choice(KINDS)
    value = d.valid(kind)
    keep = {MOBILE: 3, SSN: 0}.get(kind, 6)
    return dump(d.place(kind, value[:keep] + "*" * (len(value) - keep - 4) + value[-4:]))


def bad_checksum(d: Doc) -> str:
    """Unlabelled: a labelled number with a typo is arguably still personal."""
    kind = d.choice([ID, CARD, IBAN])
    value = d.valid(kind)
    return dump(d.place("any", value[:-1] + d.choice([c for c in string.digits if c != value[-1]])))


def business(topic: str, draw: Callable[[Doc], Any]) -> Family:
    """A clean family: one value in a sentence, or 1-8 as records, nested JSON, a table or another layout."""

    def family(d: Doc) -> str:
        shape = d.randrange(8)
        if shape >= 6:
            return d.laid_out(topic, [draw(d) for _ in range(d.randint(1, 8))])
        if shape < 2:
            return dump(mcp_text(d.sentence(topic, draw(d))))
        key = d.field(topic)
        rows = [d.record(key, draw(d)) for _ in range(d.randint(1, 8))]
        if shape < 4:
            return dump({"items": rows})
        return dump(mcp_text(dump(rows, d.random() < 0.5) if shape == 4 else table(rows, d.random() < 0.5)))

    return family


def small_numbers(d: Doc) -> str:
    top = d.choice([10, 100, 1000, 10000])
    values = [d.randrange(top) for _ in range(d.randint(4, 24))]
    return dump(d.record(d.field("series"), d.choice([values, str(values), " ".join(map(str, values))])))


NEGATIVES: dict[str, Family] = {
    "epoch": business("time", lambda d: int(d.moment().timestamp() * 1000 ** d.randrange(4))),
    "datetime": business("time", lambda d: f"{d.moment():%Y%m%d%H%M%S%f}"[: d.choice([14, 14, 17])]),
    "snowflake": business("id", lambda d: d.choice([int, str])(snowflake(d))),
    "order": business("order", order_number),
    "tracking": business("tracking", lambda d: d.choice(["", "", "SF", "YT"]) + d.number(d.choice([12, 13, 14, 15]))),
    "invoice": business("invoice", lambda d: d.choice([d.digits(8), d.digits(12), "2" + d.digits(19), d.number(16)])),
    "decimal": business("any", lambda d: d.choice([float, str])(d.uniform(-1, 1) * 10 ** d.randrange(4))),
    "uuid": business("any", lambda d: str(uuid.UUID(int=d.getrandbits(128), version=4))),
    "hex_hash": business("any", lambda d: d.randbytes(d.choice([16, 20, 32])).hex()),
    "base64": business("any", lambda d: base64.b64encode(d.randbytes(d.randint(12, 200))).decode()),
    "imei": business("imei", imei),
    "ean": business("ean", ean),
    "credit_code": business("company", credit_code),
    "amount": business("amount", lambda d: d.choice(["{:.2f}", "{:.2f}", "{:.0f}"]).format(10 ** d.uniform(2, 13))),
    "masked": masked,
    "small_numbers": small_numbers,
    "bad_checksum": bad_checksum,
}


def load(wording: str) -> Vocab:
    return Vocab(**json.loads((Path(__file__).parent / "wording" / f"{wording}.json").read_text()))


def generate(wording: str, seed: int, n: int) -> Iterator[dict[str, Any]]:
    """`n` documents: positive and clean alternate, and families take turns within each."""
    vocab = load(wording)
    sides = [("pos", list(POSITIVES.items())), ("neg", list(NEGATIVES.items()))]
    for i in range(n):
        side, families = sides[i % 2]
        name, family = families[i // 2 % len(families)]
        d = Doc(f"{wording}/{seed}/{i}")
        d.vocab, d.expect = vocab, []
        raw = family(d)
        yield {"id": f"{wording}-{seed}-{i}", "family": f"{side}/{name}", "json": raw, "expect": d.expect}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wording", help="the name of a file in wording/, without .json")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--n", type=int, default=20000, help="documents, half of them clean")
    args = parser.parse_args()
    for row in generate(args.wording, args.seed, args.n):
        print(json.dumps(row))


if __name__ == "__main__":
    main()
