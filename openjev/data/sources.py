"""The one place that reads input: rows from a file, a folder, the Hub or memory."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from ..questions_openjev import naming, parse_json
from .decisions import has_questions
from .files import ENCODING, format_of, open_text, read_json
from .rows import Row, listing
from .tables import csv_rows, workbook_rows

JSON_FORMATS = (".json", ".jsonl", ".ndjson")
FORMATS = (".csv", ".tsv", ".xlsx", *JSON_FORMATS, ".parquet")
USUAL_SPLITS = frozenset({"train", "validation", "valid", "val", "dev", "test"})


def read_rows(
    source: Any,
    *,
    text: Sequence[str] = (),
    split: str | None = None,
    subset: str | None = None,
    encoding: str = ENCODING,
) -> Iterator[Row]:
    """Stream the rows of any source that `read_examples` takes. A table's header is found by its `text` columns."""
    if not isinstance(source, str | os.PathLike):
        yield from _memory_rows(source, split, "the data")
    elif (path := Path(source)).is_file():
        yield from _file_rows(path, text, split, encoding)
    elif (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        from datasets import load_from_disk

        yield from _memory_rows(load_from_disk(str(path)), split, str(path))
    elif path.is_dir():
        for file in _files_in(path, split):
            yield from _file_rows(file, text, None, encoding)
    elif isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and format_of(path) not in FORMATS:
        yield from _memory_rows(_hub_dataset(source, split, subset), None, source)
    else:
        raise FileNotFoundError(f"there is no file or folder {source}")


def holds_one_object(source: str, encoding: str = ENCODING) -> bool:
    """Whether a file is to be read as one JSON object, rather than as rows. One with no suffix, as a pipe, is."""
    path = Path(source)
    if not path.exists() or path.is_dir():
        return False
    return format_of(path) == "" or (format_of(path) == ".json" and _json_layout(path, encoding) == "value")


def _file_rows(path: Path, text: Sequence[str], split: str | None, encoding: str) -> Iterator[Row]:
    kind = format_of(path)
    if kind == ".xlsx":
        return workbook_rows(path, text, split)
    if split is not None:
        raise ValueError(f"{path} is one file, which has no splits; leave out --split")
    if kind in (".csv", ".tsv", ".txt"):
        return csv_rows(path, text, encoding)
    if kind in JSON_FORMATS:
        layout = _json_layout(path, encoding)
        is_lines = layout == "lines" or (layout == "value" and kind != ".json")
        return _json_lines(path, encoding) if is_lines else _json_document(path, encoding)
    if kind == ".parquet":
        return _parquet_rows(path)
    raise ValueError(f"cannot tell the format of {path} from its name; save it as one of {', '.join(FORMATS)}")


def _json_layout(path: Path, encoding: str) -> Literal["array", "lines", "value"]:
    """The name does not tell: `Dataset.to_json` writes JSON Lines whatever the file is called."""
    with open_text(path, encoding) as file:
        top = list(islice(filter(str.strip, file), 2))
    if top and top[0].lstrip().startswith("["):
        return "array"
    if len(top) == 2:
        with suppress(ValueError, RecursionError):
            json.loads(top[0])
            return "lines"
    return "value"


def _json_document(path: Path, encoding: str) -> Iterator[Row]:
    document = read_json(path, encoding)
    is_nested = isinstance(document, dict) and all(isinstance(value, dict | list) for value in document.values())
    if document and is_nested and not has_questions(Row(document, str(path))):  # Whole columns would pass for cells.
        raise ValueError(
            f"{path} is one object, with {listing(document)}; save it as a list of rows, "
            "as to_json(orient='records') does in pandas"
        )
    items = document if isinstance(document, list) else [document]
    return (_object_row(item, f"{path} item {number}") for number, item in enumerate(items, start=1))


def _json_lines(path: Path, encoding: str) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                with naming(place := f"{path} line {number}"):
                    item = parse_json(line.rstrip("\n"))
                yield _object_row(item, place)


def _object_row(item: Any, place: str) -> Row:
    if isinstance(item, str):
        return Row({"text": item}, place)
    if not isinstance(item, Mapping):
        raise ValueError(f"{place}: it is of type {type(item).__name__}; a row must be an object of columns")
    return Row(item, place)


def _parquet_rows(path: Path) -> Iterator[Row]:
    from datasets import Features
    from pyarrow import ArrowInvalid, parquet

    try:
        with parquet.ParquetFile(path) as file:
            features = Features.from_arrow_schema(file.schema_arrow)
            items = (item for batch in file.iter_batches(1024) for item in batch.to_pylist())
            yield from _arrow_rows(items, features, str(path))
    except ArrowInvalid as error:
        raise ValueError(f"{path} is not a whole Parquet file: {error}") from None


def _memory_rows(data: Any, split: str | None, name: str) -> Iterator[Row]:
    if isinstance(data, Mapping):
        if not all(hasattr(part, "features") for part in data.values()):
            raise ValueError("the data is one dict; pass a list of rows")
        data = data[_choose_split(list(data), split, name)]
    elif split is not None:
        raise ValueError(f"{name} has no splits; leave out split")
    if hasattr(data, "features"):
        return _arrow_rows(data.with_format(None), data.features or {}, name)
    if hasattr(data, "to_dict"):  # A DataFrame, which would otherwise yield the names of its columns.
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    return (_object_row(item, f"row {index}") for index, item in enumerate(data))


def _arrow_rows(items: Iterable[dict[str, Any]], features: Mapping[str, Any], name: str) -> Iterator[Row]:
    classes = {column: feature.names for column, feature in features.items() if hasattr(feature, "names")}
    first_seen: dict[str, Any] = {}
    for index, item in enumerate(items):
        if isinstance(features.get("questions"), dict) and _has_merged_options(item, first_seen):
            raise ValueError(
                f"{name} row {index}: Arrow has merged the options of different rows, so their own are lost; pass the "
                "JSONL file or the list of dicts, or store 'questions' as JSON text"
            )
        for column, names in classes.items():
            item[column] = names[item[column]] if item[column] in range(len(names)) else None  # -1 is unlabelled.
        yield Row(item, f"{name} row {index}", classes)


def _has_merged_options(item: Mapping[str, Any], first_seen: dict[str, Any]) -> bool:
    """A struct gives each row the options of all rows, in one order, with null for those that were not its own."""
    for name, question in (item["questions"] or {}).items():
        if (
            isinstance(question, dict)
            and question.get("type") == "choice"
            and isinstance(question.get("criteria"), dict)
        ):
            options = question["criteria"]
            if first_seen.setdefault(name, question) != question and None in options.values():
                return True
            answer, target = ((item.get(column) or {}).get(name) for column in ("answers", "targets"))
            if (
                answer
                and isinstance(target, list)
                and dict(zip(options, target, strict=False)).get(answer) != max(target)
            ):
                return True
    return False


def _hub_dataset(name: str, split: str | None, subset: str | None) -> Any:
    from datasets import load_dataset

    try:
        return load_dataset(name, subset, split=split)
    except OSError as error:
        raise FileNotFoundError(f"{name} is no file or folder, nor a dataset that the Hub gives: {error}") from None


def _choose_split(splits: Sequence[str], split: str | None, name: str) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    if split not in splits:
        raise ValueError(f"{name} has the splits {listing(splits)}; choose one with --split")
    return str(split)


def _files_in(folder: Path, split: str | None) -> list[Path]:
    """A folder's data files. Files of different splits are never mixed, since that would leak test rows."""
    if split is not None and (folder / split).is_dir():
        folder, split = folder / split, None
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))
    words = {
        entry: set(re.split(r"[\W_]+", entry.name.lower()))
        for entry in entries
        if entry.is_file() and format_of(entry) in FORMATS
    }
    if split is not None:
        if not (files := [file for file in words if split.lower() in words[file]]):
            raise ValueError(f"{folder} has no folder or data file named for the split {split!r}")
        return files
    if len(splits := sorted(USUAL_SPLITS & set().union(*words.values()))) > 1:
        raise ValueError(f"{folder} has files of the splits {listing(splits)}; choose one with --split")
    if not words:
        inner = listing(entry.name for entry in entries if entry.is_dir())
        remedy = f"choose one of its folders with --split: {inner}" if inner else f"use {', '.join(FORMATS)}"
        raise ValueError(f"{folder} has no data files; {remedy}")
    return list(words)
