"""The requests that are timed. Every call draws fresh states, so that no cache can answer for the model."""

from __future__ import annotations

import gzip
import json
import random
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

from openjev import Choice, Noul, Score

Requests: TypeAlias = list[dict[str, Any]]
Workload: TypeAlias = Callable[[], Requests]

# Each is one token in the tokenizers that are timed, so a state's length in words is its length in tokens.
WORDS = """the my a our order card account payment was is has not never still again twice late charged sent lost broken
arrived called asked need want help today week support refund delivery price box manager store and but because with
""".split()  # noqa: SIM905
SUBJECTS = ("card", "transfer", "refund", "cash withdrawal", "top up", "direct debit", "account")
TROUBLES = (
    "pending",
    "declined",
    "not recognised",
    "fee",
    "limit",
    "reverted",
    "not arrived",
    "wrong amount",
    "blocked",
    "how to cancel",
    "lost or stolen",
)

SHORT = {"team": Choice("Which team should handle this?", ["billing", "shipping", "technical support"])}
WIDE = {"intent": Choice("What does the customer want?", [" ".join(pair) for pair in product(SUBJECTS, TROUBLES)])}
MULTI = {
    "team": Choice("Which team should handle this?", ["billing", "shipping", "technical support", "sales"]),
    "product": Choice("Which product is this about?", ["a card", "an account", "the app", "a loan"]),
    "wish": Choice("What does the customer want?", ["a refund", "a replacement", "an explanation", "to cancel"]),
    "channel": Choice("How did they first get in touch?", ["by phone", "by mail", "in a store", "by chat"]),
    "anger": Score("How upset is the customer?", ["calm", "annoyed", "angry", "furious"]),
    "urgency": Score("How urgent is this?", ["can wait", "this week", "today", "right now"]),
    "repeat": Noul("The customer has asked about this before."),
    "leaving": Noul("The customer threatens to leave."),
}
LONG = {f"{name}{copy}": question for copy in range(3) for name, question in MULTI.items()}


def generated(tokens: int, questions: dict[str, Any]) -> Workload:
    rng = random.Random(0)
    return lambda: [{"state": " ".join(rng.choices(WORDS, k=tokens)), "questions": questions}]


def bulk(folder: Path, size: int) -> Workload:
    """`size` requests at a time from a folder of gzipped JSON Lines, none of them twice until all are used."""
    rows = []
    for path in sorted(folder.glob("*.jsonl.gz")):
        with gzip.open(path) as lines:
            rows += [{key: row[key] for key in ("state", "questions")} for row in map(json.loads, lines)]
    random.Random(0).shuffle(rows)

    def draw() -> Requests:
        rows[:] = rows[size:] + rows[:size]
        return rows[-size:]

    return draw


WORKLOADS: dict[str, Workload] = {
    "short": generated(15, SHORT),
    "multi": generated(200, MULTI),
    "wide": generated(15, WIDE),
    "long": generated(4000, dict(list(LONG.items())[:20])),
}
