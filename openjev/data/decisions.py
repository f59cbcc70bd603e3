"""Rows that bring their own questions: requests with answers, and the columns of OpenJevData and MMDM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..questions_openjev import (
    QUESTION_TYPES,
    Option,
    Question,
    Request,
    RequestError,
    check_content,
    naming,
    parse_json,
    parse_request,
)
from .answers import distribution, is_amount, one_hot, option_index
from .examples import Example
from .rows import Columns, Row, listing

REQUEST_COLUMNS = ("state", "questions", "images", "answers", "targets", "weight")
OPTION_COLUMNS = ("state", "question", "options", "answer", "gold", "correct_option_ids", "score_values", "weight")
TELLING_COLUMNS = ({"state", "questions"}, {"questions", "answers"}, {"state", "question", "options"})


def has_questions(row: Row) -> bool:
    return any(all(map(row.has, telling)) for telling in TELLING_COLUMNS)


def decision_example(row: Row) -> Example:
    return _options_example(row) if row.has("options") and not row.has("questions") else _request_example(row)


def request_of(row: Row, limits: bool = True) -> Request:
    questions = _nested(row, "questions")
    if isinstance(questions, Mapping):  # Arrow gives every row the questions of all rows, null where not its own.
        questions = {name: question for name, question in questions.items() if question is not None}
    fields = {"state": row.get("state"), "questions": questions, "images": _nested(row, "images")}
    return parse_request({**row.cells, **fields}, limits)


def _request_example(row: Row) -> Example:
    request = request_of(row, limits=False)
    answers, targets = _by_id(row, "answers", request), _by_id(row, "targets", request)
    labels = []
    for question in request.questions:
        with naming(f"question {question.id!r}"):
            labels.append(_label(question, answers.get(question.id), targets.get(question.id)))
    shares, indices = zip(*labels, strict=True)
    return Example(request, shares, indices, _weight(row), row.others(REQUEST_COLUMNS), row.place)


def _by_id(row: Row, column: str, request: Request) -> dict[str, Any]:
    values = _nested(row, column)
    if isinstance(values, list | tuple) and not request.keyed:
        values = {str(index): value for index, value in enumerate(values)}
    if values is not None and not isinstance(values, Mapping):
        raise RequestError(f"{column!r} must be an object, by question id")
    given = {name: value for name, value in (values or {}).items() if value is not None}
    if unknown := given.keys() - {question.id for question in request.questions}:
        raise RequestError(f"{column!r} has {listing(sorted(unknown, key=str))}, which 'questions' does not")
    return given


def _label(question: Question, answer: Any, shares: Any) -> tuple[tuple[float, ...], int]:
    count = len(question.options)
    target = None if shares is None else distribution(question, shares)
    if answer is None:
        if target is None:
            raise RequestError("it has no answer; give one in 'answers', or probabilities in 'targets'")
        return target, target.index(max(target))
    if question.type == "score" and type(answer) in (int, float):
        if answer not in range(count):
            raise RequestError(f"{answer} is not a level; use a whole number from 0 to {count - 1}")
        index = int(answer)
    else:
        index = option_index(question, answer)
    return target or one_hot(index, count), index


def _options_example(row: Row) -> Example:
    cells, options = Columns(row.cells), _nested(row, "options")
    check_content(cells.get("state"), "the state", ("state",))
    check_content(cells.get("question"), "'question'", ("question",))
    if not isinstance(options, list | tuple) or not options or not all(isinstance(o, Mapping) for o in options):
        raise RequestError("'options' must list objects with 'id', 'name' and 'criteria'")
    for option in options:
        check_content(option.get("name"), "an option's name", ("options",))
        check_content(option.get("criteria") or "", "an option's criteria", ("options",))
    task = cells.get("task") or "choice"
    kind: Any = "choice" if task == "multichoice" else task
    if kind not in QUESTION_TYPES:
        raise RequestError(f"unknown task {task!r:.40}; use 'choice', 'multichoice', 'score' or 'noul'")
    if kind == "noul" and len(options) != 2:
        raise RequestError(f"a noul has two options, not {len(options)}")

    answer, shares = _nested(row, "answer"), _nested(row, "gold")
    if shares is None and isinstance(answer, Mapping):
        shares = answer.get("probabilities")
    question = Question("answer", kind, cells["question"], tuple(Option(o["name"], o.get("criteria")) for o in options))
    target = distribution(question, shares)
    correct = None
    if cells.get("label_semantics") == "set_hard":
        correct = (frozenset(index for index, share in enumerate(target) if share),)
    request, columns = Request(cells["state"], (question,)), row.others(OPTION_COLUMNS)
    return Example(request, (target,), (target.index(max(target)),), _weight(row), columns, row.place, correct)


def _nested(row: Row, column: str) -> Any:
    """A column of objects or lists, which a table holds as JSON text."""
    value = row.get(column)
    if not isinstance(value, str):
        return value
    with naming(repr(column)):
        return parse_json(value) if value.strip() else None


def _weight(row: Row) -> float:
    weight = _nested(row, "weight")
    if weight is not None and not is_amount(weight):
        raise RequestError(f"'weight' must be a number of 0 or more, not {weight!r:.40}")
    return 1.0 if weight is None else float(weight)
