"""A labelled example: what every reader yields, and what calibration, evaluation and training take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..questions_openjev import Request


@dataclass(frozen=True, slots=True)
class Example:
    """
    Args:
        request: The state and its questions.
        targets: For each question, a distribution over its options; one-hot for a hard label.
        answers: For each question, the index of the right option.
        weight: How much each of its questions counts in training.
        columns: The row's other columns, such as `source`, for grouping and splitting.
        place: Where the row came from, for messages: "tickets.csv line 7".
        correct: For each question, all of its right options, where a row has several and each must outrank the rest.
    """

    request: Request
    targets: tuple[tuple[float, ...], ...]
    answers: tuple[int, ...]
    weight: float = 1.0
    columns: Mapping[str, Any] = field(default_factory=dict)
    place: str = ""
    correct: tuple[frozenset[int], ...] | None = None
