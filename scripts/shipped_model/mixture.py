"""The rows that the shipped model learns from: real sources and generated ones, mixed, and those kept apart."""

from __future__ import annotations

import gzip
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from itertools import count, islice, zip_longest
from pathlib import Path
from typing import Literal

from openjev.questions_openjev import render

from .forms import vary, with_idle_option
from .generators import Row, Template, contrast_pair, generate
from .generators.asking import Draw
from .generators.facts import stray_words
from .generators.long_states import several_needles
from .generators.vocabulary import DOMAINS

Part = Literal["train", "selection", "calibration"]
Sources = Mapping[str, list[Row]]

GENERATED_SHARE = 0.22
HELD_OUT_SHARE = 0.04  # of each source, for selection and again for calibration
# Each of 77 fine distinctions needs its own examples.
EMPHASIS = {"banking77": 3.5}
LONGEST_LIST = 6
BALANCED_BATCHES = 32
LONG_SHARE, MORE_GENERATED_SHARE, IDLE_OPTION_SHARE = 0.018, 0.13, 0.3
STRAY_SHARE = 0.35


def read_sources(folder: Path) -> dict[str, list[Row]]:
    """The rows of each `NAME.jsonl.gz` in a folder."""
    sources = {}
    for path in sorted(folder.glob("*.jsonl.gz")):
        with gzip.open(path, "rt", encoding="utf-8") as file:
            sources[path.name.removesuffix(".jsonl.gz")] = list(map(json.loads, file))
    if not sources:
        raise FileNotFoundError(f"{folder} holds no .jsonl.gz file")
    return sources


def part_of(row: Row) -> Part:
    """Decided by the state alone, so that rows which share one stay together."""
    digest = hashlib.sha256(json.dumps(row["state"], sort_keys=True).encode()).digest()
    place = int.from_bytes(digest[:8]) / 2**64
    return "selection" if place < HELD_OUT_SHARE else "calibration" if place < 2 * HELD_OUT_SHARE else "train"


def only(part: Part, sources: Sources) -> dict[str, list[Row]]:
    return {name: [row for row in rows if part_of(row) == part] for name, rows in sources.items()}


def sample(sources: Sources, each: int, seed: int = 0) -> list[Row]:
    """Up to `each` rows of every source. A larger sample holds a smaller one."""
    return [row for name, rows in sources.items() for row in Draw(f"sample-{name}-{seed}").mixed(rows)[:each]]


def generated(part: Part, seed: int = 0) -> Iterator[Row]:
    return (row for row in generate("train", 10**9, seed) if part_of(row) == part)


def mixture(sources: Sources, seed: int = 0) -> Iterator[Row]:
    """Training rows without end, in varied forms. A source repeats a row only once it has given all the others."""
    draw = Draw(f"mixture-{seed}")
    pools = {name: pool for name, pool in only("train", sources).items() if pool}
    streams = [_shuffled_for_ever(pool, draw) for pool in pools.values()]
    # Time goes by the token, so a source of long rows gives fewer.
    weights = [EMPHASIS.get(name, 1) * math.sqrt(len(pool) / _mean_size(pool)) for name, pool in pools.items()]
    made = generated("train", seed)
    while True:
        yield next(made) if draw.chance(GENERATED_SHARE) else vary(next(draw.choices(streams, weights)[0]), draw)


def harder(rows: Iterator[Row], seed: int = 1) -> Iterator[Row]:
    """A mixture with more of what it teaches too slowly: rules, long states, and passing over a way out."""
    draw, made = Draw(f"harder-{seed}"), generated("train", seed)
    for index in count():
        if draw.chance(LONG_SHARE):
            yield from _drawn(several_needles, draw, f"long-{seed}-{index}")
        elif draw.chance(MORE_GENERATED_SHARE):
            yield next(made)
        else:
            yield with_idle_option(next(rows), draw) if draw.chance(IDLE_OPTION_SHARE) else next(rows)


def with_stray_words(rows: Iterator[Row], seed: int = 2) -> Iterator[Row]:
    """Without these rows, the model learns that a "false" anywhere in the state turns a fact round."""
    draw = Draw(f"stray-{seed}")
    for index in count():
        yield from _drawn(stray_words, draw, f"stray-{seed}-{index}") if draw.chance(STRAY_SHARE) else [next(rows)]


def _drawn(template: Template, draw: Draw, key: str) -> list[Row]:
    """One side of a pair from a training domain, unless it is kept apart."""
    row = draw.pick(contrast_pair(template, draw.pick([domain for domain in DOMAINS if not domain.held_out]), key))
    return [row] if part_of(row) == "train" else []


def kept_apart(part: Part, sources: Sources, each: int) -> list[Row]:
    """Up to `each` rows of every source, and generated rows in their usual share."""
    real = sample(only(part, sources), each)
    unpaired = (row for row in generated(part) if not row["pair"])  # The other side of a pair may be trained on.
    return real + list(islice(unpaired, round(len(real) * GENERATED_SHARE / (1 - GENERATED_SHARE))))


def shortened(row: Row, draw: Draw) -> Row:
    """The row with each long list cut to its answer and some others, for stages that score every option."""
    questions = dict(row["questions"])
    for key, question in row["questions"].items():
        options = question.get("criteria")
        if question["type"] == "choice" and len(options) > LONGEST_LIST and key not in (row.get("targets") or {}):
            others = [name for name in options if name != row["answers"][key]]
            kept = {row["answers"][key], *draw.sample(others, LONGEST_LIST - 1)}
            questions[key] = question | {"criteria": {name: options[name] for name in options if name in kept}}
    return row | {"questions": questions}


def balanced(rows: list[Row], batch: int, processes: int) -> list[Row]:
    """The rows in nearly the same order, but such that the processes get equal work in every batch, and none waits."""
    result: list[Row] = []
    draw, each = Draw("balance"), batch // processes
    for start in range(0, len(rows), BALANCED_BATCHES * batch):
        ranked = sorted(rows[start : start + BALANCED_BATCHES * batch], key=lambda row: _work(row, draw))
        alike = draw.mixed([ranked[low : low + processes] for low in range(0, len(ranked), processes)])
        for low in range(0, len(alike), each):
            groups = [group[:: (-1) ** number] for number, group in enumerate(alike[low : low + each])]
            result += [row for part in zip_longest(*groups) for row in part if row]
    return result


def _work(row: Row, draw: Draw) -> int:
    """About as many as the row's tokens."""
    questions = shortened(row, draw)["questions"].values()
    asked = " ".join(f"{own.get('instructions')} {own.get('criteria') or '. .'}" for own in questions)
    return len(re.findall(r"\w{1,9}|[^\w\s']", f"{render(row['state'])} {asked}"))


def _shuffled_for_ever(rows: list[Row], draw: Draw) -> Iterator[Row]:
    while True:
        yield from draw.mixed(rows)


def _mean_size(rows: list[Row]) -> float:
    some, draw = rows[:: max(1, len(rows) // 200)], Draw("size")
    return sum(_size(row, draw) for row in some) / len(some)


def _size(row: Row, draw: Draw) -> int:
    """In characters, as trained on."""
    return len(json.dumps([row["state"], shortened(row, draw)["questions"]]))
