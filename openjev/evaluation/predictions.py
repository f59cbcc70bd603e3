"""Labelled examples as a flat list of questions, and the one run of the model that every statistic then shares."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from transformers.utils import logging

from ..calibration_openjev import Calibration
from ..data import Example
from ..deciding_openjev import PROGRESS_DELAY
from ..questions_openjev import Question, Request, RequestError, render
from .metrics import Rows, Truth

CHUNK = 128  # requests tokenised at a time, which keeps memory flat


@dataclass(frozen=True, slots=True)
class Item:
    """One labelled question, without its text.

    Args:
        row: Its example's index.
        position: Its index among that example's questions.
        case: Questions of different cases are taken to be independent.
        names: Its options, as people would call them.
        wording: A hash of its instructions.
        columns: Those of its example's columns that were asked for, as text.
    """

    row: int
    position: int
    case: int
    id: str
    names: tuple[str, ...]
    wording: int
    truth: Truth
    columns: dict[str, str]


class Run(NamedTuple):
    """Each question's logits, or else None and the reason under its index in `failures`."""

    logits: Rows
    failures: dict[int, str]
    truncated: int

    def probabilities(self, kinds: Iterable[str], calibration: Calibration) -> Rows:
        rows = zip(kinds, self.logits, strict=True)
        return [None if logits is None else calibration.probabilities(kind, logits) for kind, logits in rows]


def place_of(examples: Sequence[Example], row: int) -> str:
    return examples[row].place or f"row {row}"


def option_names(question: Question) -> tuple[str, ...]:
    return tuple(render(option.name) for option in question.options)


def right_options(example: Example, position: int) -> tuple[int, ...]:
    several = example.correct[position] if example.correct else ()
    return tuple(sorted(several)) or (example.answers[position],)


def cell(example: Example, column: str) -> str:
    """A column's value as text, which is empty where the row has none."""
    value = example.columns.get(column)
    return "" if value is None else str(value)


def list_items(examples: Sequence[Example], case: str | None = None, columns: Sequence[str] = ()) -> list[Item]:
    """Rows are one case if they agree in the column `case`, or else if they ask different things of one state."""
    items: list[Item] = []
    cases: dict[Hashable, int] = {}
    asked: Counter[int] = Counter()
    shared_names: dict[tuple[str, ...], tuple[str, ...]] = {}
    for row, example in enumerate(examples):
        request = example.request
        questions = [(option_names(question), hash(render(question.instructions))) for question in request.questions]
        key: Hashable = row
        if case:
            if not (key := cell(example, case)):
                raise ValueError(f"{place_of(examples, row)}: the column {case!r} is missing or empty; name its case")
        elif request.state and not request.images:
            # The same state with the same questions again is another draw from the traffic, and so another case.
            state = hash(render(request.state))
            asked[repeat := hash((state, *questions))] += 1
            key = state, asked[repeat]
        number = cases.setdefault(key, len(cases))
        cells = {name: cell(example, name) for name in columns if name in example.columns}
        for position, (question, (names, wording)) in enumerate(zip(request.questions, questions, strict=True)):
            truth = Truth(question.type, example.targets[position], right_options(example, position))
            names = shared_names.setdefault(names, names)
            items.append(Item(row, position, number, question.id, names, wording, truth, cells))
    if not items:
        raise ValueError("there are no examples; give at least one labelled row")
    return items


def run_model(model: Any, requests: Iterable[Request], total: int, truncate: bool = False) -> Run:
    """The logits of `total` questions. One request that is refused, or a result that is not finite, stops nothing."""
    logits: list[Sequence[float] | None] = []
    failures, truncated = {}, 0
    with logging.tqdm(total=total, unit="question", disable=None, delay=PROGRESS_DELAY, leave=False) as bar:
        remaining = iter(requests)
        while chunk := list(islice(remaining, CHUNK)):
            for row, failure, dropped in _run_chunk(model, chunk, truncate):
                if failure:
                    failures[len(logits)] = failure
                logits.append(row)
                truncated += dropped > 0
            bar.update(sum(len(request.questions) for request in chunk))
    return Run(logits, failures, truncated)


def _run_chunk(model: Any, requests: list[Request], truncate: bool) -> Iterator[tuple[list[float] | None, str, int]]:
    encodings, refusals = {}, {}
    for index, request in enumerate(requests):
        try:
            encodings[index] = model.encode(request, truncate)
        except RequestError as error:
            refusals[index] = str(error)
    results = iter(model.predict(list(encodings.values()), progress=False))
    for index, request in enumerate(requests):
        if index in refusals:
            yield from [(None, refusals[index], 0)] * len(request.questions)
            continue
        for row, dropped in zip(next(results), encodings[index].dropped, strict=True):
            yield (row, "", dropped) if math.isfinite(sum(row)) else (None, "the model's result is not finite", dropped)
