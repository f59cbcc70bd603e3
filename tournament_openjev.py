"""Narrows choices that are too wide for a model, by asking their options in groups and keeping the winners."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

from .answers_openjev import Answer
from .questions_openjev import Question, Request

OPTIONS_PER_REQUEST = 256  # so that a very wide choice does not run into the limit on a request's tokens


def groups_of(question: Question, size: int) -> list[Question]:
    """The fewest groups of at most `size` neighbouring options, as even as can be."""
    total = len(question.options)
    count = math.ceil(total / size)
    bounds = [index * total // count for index in range(count + 1)]
    return [replace(question, options=question.options[start:stop]) for start, stop in pairwise(bounds)]


def narrow(
    model: Any, request: Request, question: Question, size: int, truncate: bool, token_budget: int | None
) -> tuple[Question, int]:
    """The question with only its finalists, and the most tokens that truncation took from any of its groups."""
    most_dropped = 0
    while question.type == "choice" and len(question.options) > size:
        groups = groups_of(question, size)
        # Groups share the state's tokens, unless they would then share a row.
        step = 1 if model.layout.questions_meet else max(1, OPTIONS_PER_REQUEST // size)
        heats = [tuple(groups[start : start + step]) for start in range(0, len(groups), step)]
        encodings = [model.encode(replace(request, questions=heat), truncate) for heat in heats]
        rows = [row for logits in model.predict(encodings, token_budget) for row in logits]
        if not math.isfinite(sum(map(sum, rows))):
            raise FloatingPointError(
                f"question {question.id!r}: the model's result is not finite for one of its groups"
            )
        # No calibration changes which option comes first, so the logits decide.
        winners = [group.options[row.index(max(row))] for group, row in zip(groups, rows, strict=True)]
        most_dropped = max(most_dropped, *(max(encoding.dropped) for encoding in encodings))
        question = replace(question, options=tuple(winners))
    return question, most_dropped


def note_eliminated(answer: Answer, question: Question) -> None:
    """Calibration says nothing of the options that lost early, so its promises are kept the cautious way."""
    answer["eliminated"] = [key for key in question.keys if key not in answer["probabilities"]]
    if "prediction_set" in answer:
        answer["prediction_set"] += answer["eliminated"]
    if "abstained" in answer:
        answer["abstained"] = True
