"""Writing records as a table or as JSON. Text stays text: no cell is left for a spreadsheet to run."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

from ..questions_openjev import RequestError
from .files import StrPath, atomic_write, format_of, is_gzipped, write_text
from .rows import cell_text
from .sources import FORMATS, JSON_FORMATS
from .store import BATCH_ROWS

Record: TypeAlias = Mapping[str, Any]

SHEET_ROWS, SHEET_COLUMNS, SHEET_CELL = 1_048_576, 16_384, 32_767  # Excel's limits
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]?[\d.,]*([eE][+-]?\d+)?%?\s*")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def check_format(path: StrPath) -> None:
    kind = format_of(path)
    if kind not in FORMATS or (is_gzipped(path) and kind in (".xlsx", ".parquet")):
        raise ValueError(f"cannot tell how to write {path}; end its name with one of {', '.join(FORMATS)}")
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file to write")


def check_fits_sheet(record: Record, row_count: int) -> None:
    """Refuse what a workbook would cut short."""
    longest = max((len(cell_text(value)) for value in record.values()), default=0)
    if row_count >= SHEET_ROWS or len(record) > SHEET_COLUMNS or longest > SHEET_CELL:
        raise RequestError(
            f"a workbook holds {SHEET_ROWS:,} rows, {SHEET_COLUMNS:,} columns and {SHEET_CELL:,} characters in a cell, "
            "and this is more; write CSV, JSONL or Parquet"
        )


def write_rows(path: StrPath, rows: Iterable[Record]) -> None:
    """Save dicts as CSV, TSV, xlsx, JSON, JSONL or Parquet, by the name of `path`, which is replaced once whole."""
    check_format(path)
    records = list(rows)
    if format_of(path) == ".xlsx":
        for record in records:
            check_fits_sheet(record, len(records))
    write_records(path, lambda: records)


def write_records(path: StrPath, records: Callable[[], Iterable[Record]]) -> None:
    """Stream records to `path`, in the format that its name gives. A table calls `records` twice, first for columns."""
    kind = format_of(path)
    if kind in JSON_FORMATS:
        _write_json(path, records(), lines=kind != ".json")
        return
    types: dict[str, set[type]] = {}
    for record in records():
        for column, value in record.items():
            too_big = isinstance(value, int) and value.bit_length() > 63
            types.setdefault(column, set()).add(str if too_big else type(value))
    rows = ([record.get(column) for column in types] for record in records())
    with_header: Iterable[list[Any]] = chain([list(types)], rows)
    if kind == ".parquet":
        _write_parquet(path, types, rows)
    elif kind == ".xlsx":
        _write_workbook(path, with_header)
    else:
        with write_text(path) as file:
            writer = csv.writer(file, delimiter="\t" if kind == ".tsv" else ",")
            writer.writerows(map(_inert, row) for row in with_header)


def _inert(value: Any) -> str:
    """CSV has no types, so an apostrophe is the only way to tell a spreadsheet that "=A1" is text."""
    text = cell_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_json(path: StrPath, records: Iterable[Record], lines: bool) -> None:
    texts = (json.dumps(record, ensure_ascii=False, default=str) for record in records)
    with write_text(path) as file:
        if lines:
            file.writelines(f"{text}\n" for text in texts)
            return
        file.write("[")
        file.writelines(f"{',' if index else ''}\n{text}" for index, text in enumerate(texts))
        file.write("\n]\n")


def _write_workbook(path: StrPath, rows: Iterable[Sequence[Any]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("answers")

    def to_cell(value: Any) -> Any:
        # A workbook keeps only 15 digits of a number, which would spoil a long id.
        if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15):
            return value
        cell = WriteOnlyCell(sheet, _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", cell_text(value)))
        cell.data_type, cell.number_format = "s", "@"
        return cell

    for row in rows:
        sheet.append([to_cell(value) for value in row])
    with atomic_write(path) as temporary:
        book.save(temporary)


def _write_parquet(path: StrPath, types: Mapping[str, set[type]], rows: Iterator[Sequence[Any]]) -> None:
    """A column of one plain type keeps it. Any other is written as text."""
    import pyarrow as pa
    from pyarrow import parquet

    plain = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), bytes: pa.binary()}

    def arrow_type(found: set[type]) -> Any:
        only, *others = found - {type(None)} or {str}
        return pa.string() if others else plain.get(only, pa.string())

    schema = pa.schema({column: arrow_type(found) for column, found in types.items()})
    with atomic_write(path) as temporary, parquet.ParquetWriter(temporary, schema) as writer:
        while batch := list(islice(rows, BATCH_ROWS)):
            columns = [
                [value if value is None or kind != pa.string() else cell_text(value) for value in values]
                for kind, values in zip(schema.types, zip(*batch, strict=True), strict=True)
            ]
            writer.write_batch(pa.record_batch(columns, schema))
