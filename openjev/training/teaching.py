"""Training without labels: a teacher model's distributions as the targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..calibration_openjev import Calibration
from ..data import Example, read_examples
from ..data.decisions import has_questions, request_of
from ..data.reading import read_questions
from ..data.rows import Row, as_list, check_rows, state_of
from ..data.sources import read_rows
from ..data.store import Mapped, on_disk
from ..questions_openjev import Request, RequestError, naming
from .rows import OptionValues

TEACHER_ROWS = 256  # scored together


def read_unlabelled(
    source: Any, *, questions: Any = None, text: str | Sequence[str] | None = None, **reading: Any
) -> Sequence[Example]:
    """Requests, or a table of texts to ask `questions` of, as examples with even targets: for `teach` or `feedback`."""
    asked, columns = None if questions is None else read_questions(questions, limits=False), as_list(text)

    def convert(row: Row) -> Example:
        if not (asked or has_questions(row)):
            raise RequestError("it has no questions; give them with --questions")
        request = Request(state_of(row, columns), asked) if asked else request_of(row, limits=False)
        targets = tuple((1 / len(question.options),) * len(question.options) for question in request.questions)
        return Example(request, targets, (0,) * len(targets), columns=row.others(()), place=row.place)

    rows = on_disk(read_rows(source, text=columns, **reading))
    if not rows:
        raise ValueError("the data has no rows")
    check_rows(rows, convert)
    return Mapped(convert, rows)


def teach(examples: Any, teacher: Any, truncate: bool = False) -> Sequence[Example]:
    """The examples with a teacher model's calibrated distributions as their targets."""
    rows, logits, calibration = read_examples(examples), OptionValues(), Calibration(**teacher.config.calibration)
    for start in range(0, len(rows), TEACHER_ROWS):
        encodings = []
        for example in rows[start : start + TEACHER_ROWS]:
            with naming(f"the teacher, on {example.place or 'a row'}"):
                encodings.append(teacher.encode(example.request, truncate))
        for row in teacher.predict(encodings):
            logits.append(row)
    if not np.isfinite(logits.values).all():
        raise FloatingPointError(f"the teacher's results are not finite in {teacher.backbone.dtype}")

    def taught(row: int) -> Example:
        example, targets = rows[row], []
        for number, question in enumerate(example.request.questions):
            targets.append(tuple(calibration.probabilities(question.type, logits.of(example, row, number))))
        answers = tuple(target.index(max(target)) for target in targets)
        return replace(example, targets=tuple(targets), answers=answers, correct=None)

    return Mapped(taught, range(len(rows)))
