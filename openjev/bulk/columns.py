"""Answers as the columns of a table, under names that the input's own columns do not have."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..answers_openjev import Answer
from ..data.rows import fold

CLASH_PREFIX = "predicted_"


def free_name(name: str, taken: set[str]) -> str:
    """`taken` holds folded names, since spreadsheets and databases do not tell columns apart by case."""
    while fold(name) in taken:
        name = CLASH_PREFIX + name
    return name


class AnswerColumns:
    """Question "team" gives `team`, `team_confidence`, `team_p_billing` and so on, the same in every row."""

    def __init__(self, input_columns: Iterable[str]) -> None:
        self.taken = {fold(column) for column in input_columns}
        self.names: dict[tuple[str, str], str] = {}

    def __call__(self, answers: Mapping[str, Answer]) -> dict[str, Any]:
        return {
            self._name(question_id, suffix): value
            for question_id, answer in answers.items()
            for suffix, value in _fields(answer).items()
        }

    def _name(self, question_id: str, suffix: str) -> str:
        if (question_id, suffix) not in self.names:
            stem = self._name(question_id, "") if suffix else question_id
            self.names[question_id, suffix] = name = free_name(stem + suffix, self.taken)
            self.taken.add(fold(name))
        return self.names[question_id, suffix]


def _fields(answer: Answer) -> dict[str, Any]:
    """An answer's values by suffix. Fields that calibration or truncation add are taken as they come."""
    kind = answer["type"]
    fields = {"": answer[kind]}
    fields |= {f"_{key}": answer[key] for key in answer if key not in ("type", kind, "legend", "probabilities")}
    return fields | {f"_p_{option}": share for option, share in answer.get("probabilities", {}).items()}
