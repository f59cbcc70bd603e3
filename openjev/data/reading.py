"""`read_examples`: labelled data of any format and shape, checked before it is returned."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..questions_openjev import Question, naming, parse_questions
from .decisions import decision_example, has_questions
from .examples import Example
from .files import ENCODING, StrPath, read_json
from .labels import label_table
from .rows import Row, as_list, check_rows
from .sources import read_rows
from .store import Mapped, on_disk


def read_examples(
    source: Any,
    *,
    text: str | Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    instructions: str | None = None,
    questions: Mapping[str, Any] | StrPath | None = None,
    split: str | None = None,
    subset: str | None = None,
    encoding: str = ENCODING,
) -> Sequence[Example]:
    """Read labelled data. A bad row raises `ValueError` with its line, and no row is left out.

    Args:
        source: A file (CSV, TSV, xlsx, JSON, JSONL, Parquet), a folder of them, the name of a Hub dataset, a
            `datasets.Dataset`, or a list of dicts or of `Example`s.
        text: A table's text column, if it is not called text or state. Several make the state an object.
        label: A table's label column, or several. Each becomes a choice among the labels found in it.
        instructions: The wording of that choice.
        questions: Questions whose ids are label columns, or a JSON file of them, in place of those choices.
        split: The split of a dataset or a folder, or the sheet of a workbook.
        subset: The configuration of a Hub dataset that has several.
        encoding: That of text files.

    Returns:
        The examples, in order. Those from files and datasets stay on disk until they are asked for.
    """
    if isinstance(source, Iterator):
        source = list(source)
    if _are_examples(source):
        return source
    given = None if questions is None else read_questions(questions, limits=False)
    text, label = as_list(text), as_list(label)
    stream = read_rows(source, text=text, split=split, subset=subset, encoding=encoding)
    in_memory = isinstance(source, list | tuple)
    rows = list(stream) if in_memory else on_disk(stream)
    if not rows:
        raise ValueError(f"{source if isinstance(source, str | os.PathLike) else 'the data'} has no rows")

    convert: Callable[[Row], Example]
    if has_questions(rows[0]) and not label:
        if text or instructions or given:
            raise ValueError("these rows bring their own questions; leave out --text, --instructions and --questions")
        convert = decision_example
    else:
        convert = label_table(rows, text, label, instructions, given)
    check_rows(rows, convert)
    return list(map(convert, rows)) if in_memory else Mapped(convert, rows)


def read_questions(source: Any, limits: bool = True) -> tuple[Question, ...]:
    """Check questions, or a JSON file that holds them: alone, or as the `questions` of a request."""
    if not isinstance(source, str | os.PathLike):
        return parse_questions(source, limits)
    content = read_json(source)
    inner = content.get("questions") if isinstance(content, dict) else None
    is_request = isinstance(inner, list) or (isinstance(inner, dict) and not isinstance(inner.get("type"), str))
    with naming(str(source)):
        return parse_questions(inner if is_request else content, limits)


def _are_examples(source: Any) -> bool:
    if isinstance(source, str) or not isinstance(source, Sequence) or not source:
        return False
    return isinstance(source[0], Example)
