"""Text and label tables: each label column is a question."""

from __future__ import annotations

import logging
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..questions_openjev import MAX_OPTIONS, Option, Question, Request, RequestError, naming
from .answers import one_hot, option_index
from .examples import Example
from .rows import UNNAMED, Row, cell_text, find_column, fold, listing, state_of, text_columns

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelTable:
    """Makes an example of a row. `questions` is keyed by label column; an empty cell leaves its question out."""

    text: Sequence[str]
    questions: Mapping[str, Question]

    def __call__(self, row: Row) -> Example:
        state = state_of(row, self.text)
        asked, answers = [], []
        for column, question in self.questions.items():
            with naming(f"column {column!r}"):
                if label := _typed(row, column).strip():
                    asked.append(question)
                    answers.append(option_index(question, label))
        if not asked:
            raise RequestError(f"it has no label in {listing(self.questions)}; fill it in, or remove the row")
        targets = tuple(one_hot(index, len(question.options)) for index, question in zip(answers, asked, strict=True))
        columns = row.others([*text_columns(row, self.text), *self.questions])
        return Example(Request(state, tuple(asked)), targets, tuple(answers), columns=columns, place=row.place)


def label_table(
    rows: Sequence[Row],
    text: Sequence[str],
    labels: Sequence[str],
    instructions: str | None,
    questions: Sequence[Question] | None,
) -> LabelTable:
    """Match label columns to the given questions, or make a choice of the labels found in each."""
    first = rows[0]
    with naming(first.place):
        taken = text_columns(first, text)
        if questions and not labels and (len(questions) > 1 or _has_column(rows, questions[0].id)):
            labels = [question.id for question in questions]
        labels = labels or [_label_column(first, taken)]
        for column in labels:
            if not _has_column(rows, column):
                raise RequestError(f"there is no label column {column!r}; the columns are {listing(first.cells)}")
            if find_column(first.cells, column) in taken:
                raise RequestError(f"the column {column!r} cannot be both the text and a label")
    if instructions is not None and (questions or len(labels) > 1):
        raise ValueError("--instructions words a single label column; word each question in --questions instead")
    if not questions:
        return LabelTable(text, {column: _found_question(rows, column, instructions) for column in labels})
    if len(labels) == len(questions) == 1:
        return LabelTable(text, {labels[0]: questions[0]})
    by_id = {question.id: question for question in questions}
    matched = {column: find_column(by_id, column) for column in labels}
    if missing := [column for column, name in matched.items() if name is None]:
        raise ValueError(f"no question has the id {listing(missing)}; the ids are {listing(by_id)}")
    return LabelTable(text, {column: by_id[str(name)] for column, name in matched.items()})


def _has_column(rows: Sequence[Row], name: str) -> bool:
    return any(row.has(name) for row in rows)


def _label_column(row: Row, taken: Sequence[str]) -> str:
    if row.has("label"):
        return "label"
    others = [column for column in row.cells if column not in taken and not str(column).startswith(UNNAMED)]
    if len(others) != 1 or fold(others[0]) == "id":
        raise RequestError(f"there is no column 'label'; name the labels with --label. It has {listing(row.cells)}")
    return others[0].strip().lower()


def _typed(row: Row, column: str) -> str:
    value = row.get(column)
    if isinstance(value, Mapping | list | tuple):
        raise RequestError(f"{value!r:.60} is not one label; for several labels, give each a column of its own")
    if isinstance(value, bytes):
        raise RequestError(f"{value!r:.60} is of type bytes; store labels as text")
    return unicodedata.normalize("NFC", cell_text(value))  # An accent is the same, however it was stored.


def _found_question(rows: Sequence[Row], column: str, instructions: str | None) -> Question:
    declared = rows[0].classes or {}
    known = find_column(declared, column)
    names = declared[known] if known else _labels_found(rows, column)
    if len(names) < 2:
        raise RequestError(
            f"the column {column!r} of {rows[0].place} and below has {f'only {names[0]!r}' if names else 'no labels'}, "
            "which leaves nothing to choose from; list all the options with --questions"
        )
    wording = instructions or f"Which {column.replace('_', ' ')} fits the text?"
    return Question(column, "choice", wording, tuple(Option(name) for name in names))


def _labels_found(rows: Sequence[Row], column: str) -> list[str]:
    """Sorted, so that the order of the rows does not matter."""
    seen: dict[str, tuple[str, str]] = {}
    padded = None
    for row in rows:
        with naming(row.place):
            typed = _typed(row, column)
            if not (label := typed.strip()):
                continue
            padded = padded or (f"{row.place}: {typed!r:.60}" if typed != label else None)
            earlier, place = seen.setdefault(fold(label).removesuffix("."), (label, row.place))
            if earlier != label:
                raise RequestError(
                    f"the label {label!r:.60} differs from {earlier!r:.60} at {place} only by case, spaces, "
                    "a full stop or the form of a letter; spell them alike, or list the options with --questions"
                )
            if len(seen) > MAX_OPTIONS:
                raise RequestError(
                    f"the column {column!r} has more than {MAX_OPTIONS} different labels; "
                    "name the right column with --label, or list the options with --questions"
                )
    if padded:
        logger.warning("%s has spaces around it; labels are read without them", padded)
    return sorted(label for label, _ in seen.values())
