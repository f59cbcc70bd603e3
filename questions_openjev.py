"""Requests and their questions: what users write, and the one place where it is checked."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Content: TypeAlias = str | Mapping[str, Any] | Sequence[Any]
QuestionType: TypeAlias = Literal["choice", "score", "noul"]
Path: TypeAlias = tuple[str | int, ...]

QUESTION_TYPES: tuple[QuestionType, ...] = ("choice", "score", "noul")
MAX_OPTIONS = 255
MAX_LEVELS = 10
MAX_DEPTH = 64
MAX_VALUES = 1_000_000


class RequestError(ValueError):
    """A request that cannot be answered as it stands.

    `path` leads to the fault, as in `("questions", "topic", "criteria")`. `kind` is "schema" for a missing field or
    a wrong type, "tokens" for too long an input, and "value" for the rest.
    """

    def __init__(self, message: str, path: Path = (), kind: Literal["schema", "value", "tokens"] = "value") -> None:
        super().__init__(message)
        self.path = path
        self.kind = kind


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Start the message of any `RequestError` raised inside with `place`."""
    try:
        yield
    except RequestError as error:
        error.args = (f"{place}: {error}",)
        raise


class Choice(dict[str, Any]):
    """Pick one option. `criteria` lists the names, or maps each name to a description or None."""

    def __init__(self, instructions: Content | None = None, criteria: Mapping[str, Any] | Sequence[str] = ()) -> None:
        if isinstance(criteria, list | tuple) and all(isinstance(name, str) for name in criteria):
            # A repeated name stays in its list, to be refused when the question is asked.
            criteria = dict.fromkeys(criteria) if len(set(criteria)) == len(criteria) else criteria
        super().__init__(type="choice", instructions=instructions, criteria=criteria)


class Score(dict[str, Any]):
    """Place the state on a scale. `criteria` lists the levels, lowest first."""

    def __init__(self, instructions: Content | None = None, criteria: Sequence[Content] = ()) -> None:
        super().__init__(type="score", instructions=instructions, criteria=criteria)


class Noul(dict[str, Any]):
    """Answer yes or no. `criteria` may describe what counts as "true" and as "false"."""

    def __init__(self, instructions: Content | None = None, criteria: Mapping[str, Any] | None = None) -> None:
        super().__init__(type="noul", instructions=instructions, criteria=criteria)


@dataclass(frozen=True, slots=True)
class Option:
    """One possible answer. A score level's name is its content; a noul's options are "False", then "True".

    `listed` is False for a side that a noul's criteria leave out, which some releases tell apart from a null one.
    """

    name: Content
    description: Content | None = None
    listed: bool = True


@dataclass(frozen=True, slots=True)
class Question:
    """A question as the model sees it. Jev's limits do not bind this type, since training rows go beyond them."""

    id: str
    type: QuestionType
    instructions: Content | None
    options: tuple[Option, ...]

    @property
    def keys(self) -> list[str]:
        """What an answer calls each option: a choice's names, a score's level numbers, or false and true."""
        if self.type == "choice":
            return [render(option.name) for option in self.options]
        return ["false", "true"] if self.type == "noul" else [str(level) for level in range(len(self.options))]


@dataclass(frozen=True, slots=True)
class Request:
    """A checked request. `keyed` says whether the questions came by id, as the answers then will."""

    state: Content
    questions: tuple[Question, ...]
    images: tuple[Any, ...] = ()
    keyed: bool = True


def render(content: Content | None, compact: bool = False) -> str:
    """Content as text: a string is itself and anything else is JSON, with sorted keys and no spaces if `compact`."""
    if content is None or isinstance(content, str):
        return content or ""
    separators = (",", ":") if compact else None
    return json.dumps(content, ensure_ascii=False, sort_keys=compact, separators=separators, default=_plain)


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value.item()


def parse_json(text: str | bytes) -> Any:
    """Read JSON, refusing a repeated key, which would otherwise drop an option or a question unseen."""

    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            repeated = _most_repeated([key for key, _ in pairs])
            raise RequestError(f"the key {repeated!r} is a duplicate; give each key of an object once")
        return result

    try:
        return json.loads(text, object_pairs_hook=to_dict)
    except RequestError:
        raise
    except RecursionError:
        raise RequestError(f"the JSON is nested more than {MAX_DEPTH} deep; flatten it") from None
    except ValueError as error:
        raise RequestError(f"not valid JSON: {error}", kind="schema") from None


def parse_request(request: Any, limits: bool = True, strict: bool = False) -> Request:
    """Check `{"state": ..., "questions": ..., "images": ...}`.

    `limits=False` lifts the caps on options and levels. `strict=True` refuses the short forms that Jev does not have.
    """
    if not isinstance(request, Mapping):
        raise _wrong_type("a request", request, "an object with 'state' and 'questions'", ())
    state, questions, images = request.get("state"), request.get("questions"), request.get("images")
    check_content(state, "the state", ("state",))
    if images is not None and not isinstance(images, list | tuple):
        raise _wrong_type("'images'", images, "a list", ("images",))
    for field in ("assets", "videos"):
        if request.get(field):
            raise RequestError(f"{field!r} are not read here; pass pictures as 'images'", (field,))
    if strict:
        _refuse_short_forms(questions)
    return Request(
        request["state"], parse_questions(questions, limits), tuple(images or ()), isinstance(questions, Mapping)
    )


def parse_questions(questions: Any, limits: bool = True) -> tuple[Question, ...]:
    """Check questions given by id, or as a list, where their ids are "0", "1" and so on."""
    if isinstance(questions, list | tuple):
        questions = {str(index): question for index, question in enumerate(questions)}
    if not isinstance(questions, Mapping):
        raise _wrong_type("'questions'", questions, "an object of questions by id, or a list", ("questions",))
    if not questions:
        raise RequestError("there are no questions; give at least one", ("questions",), "schema")
    parsed = []
    for question_id, question in questions.items():
        with naming(f"question {question_id!r}"):
            parsed.append(_parse_question(question_id, question, limits))
    return tuple(parsed)


def check_content(value: Any, what: str, path: Path) -> None:
    """Refuse anything but a string, or an object or array of finite JSON values."""
    if isinstance(value, str):
        return _check_text(value, what, path)
    if not isinstance(value, Mapping | list | tuple):
        raise _wrong_type(what, value, "a string, an object or an array", path)
    level, count = [value], 0
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, Mapping | list | tuple):
                if (count := count + len(item)) > MAX_VALUES:
                    raise RequestError(f"{what} holds more than {MAX_VALUES:,} values; send less", path, "tokens")
                inner += _values(item, what, path)
            else:
                _check_scalar(item, what, path)
        if not (level := inner):
            return None
    raise RequestError(f"{what} is nested more than {MAX_DEPTH} deep; flatten it", path)


def _refuse_short_forms(questions: Any) -> None:
    if not isinstance(questions, Mapping):
        raise _wrong_type("'questions'", questions, "an object of questions by id", ("questions",))
    for question_id, question in questions.items():
        if not isinstance(question, Mapping):
            continue
        path, criteria = ("questions", question_id, "criteria"), question.get("criteria")
        with naming(f"question {question_id!r}"):
            if "options" in question:
                raise RequestError("Jev has no field 'options'; call it 'criteria'", path, "schema")
            if question.get("type") == "choice" and not isinstance(criteria, Mapping):
                raise _wrong_type("'criteria'", criteria, "an object of names, each with a description or null", path)


def _parse_question(question_id: Any, question: Any, limits: bool) -> Question:
    path: Path = ("questions", question_id)
    if not isinstance(question_id, str) or not question_id:
        raise RequestError("its id must be a string that is not empty", path)
    _check_text(question_id, "its id", path)
    if not isinstance(question, Mapping):
        raise _wrong_type("it", question, "an object with 'type', 'instructions' and 'criteria'", path)
    kind = question.get("type")
    if kind not in QUESTION_TYPES:
        raise RequestError(f"unknown type {kind!r:.40}; use 'choice', 'score' or 'noul'", (*path, "type"), "schema")
    for key in question:
        if key not in ("type", "instructions", "criteria", "options"):
            raise RequestError(f"unknown field {key!r:.40}; use 'type', 'instructions' and 'criteria'", (*path, key))
    instructions, criteria = question.get("instructions"), question.get("criteria")
    if question.get("options") is not None:
        if criteria is not None:
            raise RequestError("it has both 'criteria' and 'options'; keep one", (*path, "options"))
        criteria = question["options"]
    if instructions is not None:
        check_content(instructions, "'instructions'", (*path, "instructions"))

    options = _OPTION_PARSERS[kind](criteria, (*path, "criteria"), limits)
    if kind == "noul" and not instructions and not any(option.description for option in options):
        raise RequestError("a noul needs some text; give 'instructions', or criteria for 'true' or 'false'", path)
    return Question(question_id, kind, instructions, options)


def _choice_options(criteria: Any, path: Path, limits: bool) -> tuple[Option, ...]:
    if not isinstance(criteria, Mapping | list | tuple):
        raise _wrong_type("'criteria'", criteria, "the options, as names with descriptions or a list of names", path)
    _check_count(len(criteria), "options", MAX_OPTIONS if limits else math.inf, path)
    for name in criteria:
        if not isinstance(name, str):
            raise _wrong_type("an option's name", name, "a string", path)
        _check_text(name, "an option's name", path)
    if isinstance(criteria, Mapping):
        return tuple(_described(name, description, (*path, name)) for name, description in criteria.items())
    if len(set(criteria)) < len(criteria):
        raise RequestError(f"the option {_most_repeated(criteria)!r} is a duplicate; give each option once", path)
    return tuple(Option(name) for name in criteria)


def _score_options(criteria: Any, path: Path, limits: bool) -> tuple[Option, ...]:
    if not isinstance(criteria, list | tuple):
        raise _wrong_type("'criteria'", criteria, "a list of levels, lowest first", path)
    _check_count(len(criteria), "levels", MAX_LEVELS if limits else math.inf, path)
    for index, level in enumerate(criteria):
        check_content(level, f"level {index}", (*path, index))
    return tuple(Option(level) for level in criteria)


def _noul_options(criteria: Any, path: Path, limits: bool) -> tuple[Option, ...]:
    if criteria is not None and not isinstance(criteria, Mapping):
        raise _wrong_type("'criteria'", criteria, "an object that describes 'true' and 'false', or left out", path)
    sides = {str(key).lower(): description for key, description in (criteria or {}).items()}
    sides = {side: sides[word] for word, side in (("no", "false"), ("yes", "true")) if word in sides} | sides
    return tuple(
        _described(side.title(), sides[side], (*path, side)) if side in sides else Option(side.title(), listed=False)
        for side in ("false", "true")
    )


_OPTION_PARSERS = {"choice": _choice_options, "score": _score_options, "noul": _noul_options}


def _described(name: str, description: Any, path: Path) -> Option:
    if description is not None:
        check_content(description, f"the description of {name!r:.40}", path)
    return Option(name, description)


def _check_count(count: int, noun: str, limit: float, path: Path) -> None:
    if count == 0:
        raise RequestError(f"it has no {noun}; give at least one in 'criteria'", path)
    if count > limit:
        raise RequestError(f"it has {count} {noun} and the limit is {limit}; merge some, or ask in rounds", path)


def _values(container: Mapping[Any, Any] | Sequence[Any], what: str, path: Path) -> Sequence[Any]:
    if not isinstance(container, Mapping):
        return container
    for key in container:
        if not isinstance(key, str):
            raise _wrong_type(f"a key in {what}", key, "a string", path)
        _check_text(key, what, path)
    return list(container.values())


def _check_scalar(value: Any, what: str, path: Path) -> None:
    if getattr(value, "shape", None) == ():  # a NumPy number, as the rows of a data frame hold
        value = value.item()
    if isinstance(value, str):
        _check_text(value, what, path)
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise RequestError(f"{what} holds NaN or an infinity; use null or a string in its place", path, "schema")
    elif value is not None and not isinstance(value, int):
        raise _wrong_type(f"a value in {what}", value, "a JSON value, such as a string", path)


def _check_text(text: str, what: str, path: Path) -> None:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(f"{what} holds half of a surrogate pair; send valid Unicode", path) from None


def _most_repeated(names: Sequence[str]) -> str:
    return Counter(names).most_common(1)[0][0]


def _wrong_type(what: str, value: Any, expected: str, path: Path) -> RequestError:
    found = "missing or null" if value is None else f"of type {type(value).__name__}"
    if isinstance(value, float) and math.isnan(value):
        found = "NaN"
    return RequestError(f"{what} is {found}; it must be {expected}", path, "schema")
