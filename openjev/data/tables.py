"""Rows from CSV files and workbooks, as people save them. Every cell stays the text that was typed."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from datetime import datetime, time
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

from .files import open_text
from .rows import TEXT_COLUMNS, UNNAMED, Row, cell_text, fold, listing

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # In a table of one column, a comma is part of the text.
HEADER_SEARCH = 30  # lines
MAX_CELL = 2**31 - 1  # characters; the csv module's own limit is less than a long document
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")  # as Excel stores a carriage return; openpyxl leaves it so


class Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def csv_rows(path: Path, text: Sequence[str], encoding: str) -> Iterator[Row]:
    """The delimiter is the one that splits the header, which is known by its text column; nothing is guessed."""
    csv.field_size_limit(MAX_CELL)
    with open_text(path, encoding) as file:
        top = list(islice(file, HEADER_SEARCH))
        if top and "\0" in top[0]:  # UTF-16 with no byte-order mark passes for UTF-8.
            raise UnicodeError
        starts = [top[index:] for index in range(len(top))]  # A header's cells may hold line breaks too.
        delimiters = [max(DELIMITERS, key=partial(_fit, lines, text)) for lines in starts]
        cells = map(_first_record, starts, delimiters)
        header = _find_header([Line(*numbered) for numbered in enumerate(cells, start=1)], text, str(path))
        delimiter = delimiters[header.number - 1] if len(header.cells) > 1 else NO_DELIMITER
        lines = _csv_lines(chain(top[header.number - 1 :], file), delimiter, header.number, path)
        yield from _table_rows(lines, f"{path} line")


def workbook_rows(path: Path, text: Sequence[str], sheet: str | None) -> Iterator[Row]:
    from openpyxl import load_workbook

    try:
        book = load_workbook(path, read_only=True, data_only=True)
    except (BadZipFile, KeyError):
        raise ValueError(f"{path} is not a whole, unprotected workbook; save it again as .xlsx or CSV") from None
    with closing(book):
        sheets = {page.title: page for page in book.worksheets if page.sheet_state == "visible"}
        tops = {name: list(islice(_sheet_lines(page), HEADER_SEARCH)) for name, page in sheets.items()}
        if sheet is None:
            tables = [name for name, top in tops.items() if any(_is_header(line, text) for line in top)]
            if len(tables) > 1:
                raise ValueError(f"{path} has tables on the sheets {listing(tables)}; choose one with --split")
            sheet = next(iter(tables or sheets))
        if sheet not in sheets:
            raise ValueError(f"{path} has no sheet {sheet!r}; it has {listing(sheets)}")
        header = _find_header(tops[sheet], text, str(path))
        yield from _table_rows(islice(_sheet_lines(sheets[sheet]), header.number - 1, None), f"{path} row")


def _csv_lines(texts: Iterable[str], delimiter: str, first: int, path: Path) -> Iterator[Line]:
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = first
    try:
        for cells in reader:
            yield Line(number, cells)
            number = first + reader.line_num
    except csv.Error:
        raise ValueError(
            f"{path} line {number}: a cell opens with a quotation mark but does not end with one; "
            'put the whole cell in quotes, and write each quotation mark inside it twice ("")'
        ) from None


def _sheet_lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some programs write a wrong size, and rows beyond it would be lost.
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        yield Line(number, [_shown(cell) for cell in cells])


def _shown(cell: Any) -> str:
    """A workbook's cell as its owner sees it: 7 in the format 000 is 007."""
    if isinstance(cell.value, bool):
        return str(cell.value).upper()
    if isinstance(cell.value, int) and (digits := re.fullmatch(r"(0+)(\.0+)?", cell.number_format)):
        return str(cell.value).zfill(len(digits[1])) + (digits[2] or "")
    if isinstance(cell.value, datetime) and cell.value.time() == time.min:
        return str(cell.value.date())
    text = _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), cell_text(cell.value))
    return re.sub("\r\n?", "\n", text)


def _is_header(line: Line, text: Sequence[str]) -> bool:
    return not set(map(fold, text or TEXT_COLUMNS)).isdisjoint(map(fold, line.cells))


def _first_record(lines: Sequence[str], delimiter: str) -> list[str]:
    return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _fit(lines: Sequence[str], text: Sequence[str], delimiter: str) -> tuple[bool, int]:
    split = Line(0, _first_record(lines, delimiter))
    return _is_header(split, text), split.width


def _find_header(top: Sequence[Line], text: Sequence[str], name: str) -> Line:
    """The first line that names the text column. What is above it must look like a title, or rows would be lost."""
    filled = [line for line in top if line.width]
    if not filled:
        raise ValueError(f"{name} is empty; it needs a header and some rows")
    for index, line in enumerate(filled):
        below = filled[index + 1 : index + 2]
        is_title = line.width == 1 and any(other.width > 1 and _is_header(other, text) for other in below)
        if _is_header(line, text) and not is_title:
            above = filled[index - 1] if index else None
            if above and above.number == line.number - 1 and above.width >= max(line.width, 2):
                raise ValueError(
                    f"{name}: line {line.number} looks like the header, but line {above.number} looks like a row; "
                    "put the header first, or a blank line between a title and the header"
                )
            return line
    likeliest = next((line for line in filled[:5] if line.width > 1), filled[0])
    raise ValueError(
        f"{name} has no header with a column {(text or TEXT_COLUMNS)[0]!r}; add one, or name the column to read "
        f"with --text. Line {likeliest.number} has {listing(cell.strip() for cell in likeliest.cells)}"
    )


def _table_rows(lines: Iterator[Line], place: str) -> Iterator[Row]:
    """The rows under the first line, which is the header."""
    header = next(lines)
    names = [" ".join(cell.split()) for cell in header.cells]
    while not names[-1]:
        names.pop()
    columns = [name or f"{UNNAMED}{index}" for index, name in enumerate(names)]
    if repeated := sorted({column for column in columns if columns.count(column) > 1}):
        raise ValueError(f"{place} {header.number}: the header has {listing(repeated)} twice; rename one")
    for line in lines:
        where = f"{place} {line.number}"
        if not line.width:
            continue
        if any(cell.strip() for cell in line.cells[len(columns) :]):
            raise ValueError(
                f"{where}: it has {len(line.cells)} cells and the header has {len(columns)}; "
                "put quotes around a cell that holds the delimiter, or name every column"
            )
        cells = (line.cells + [""] * len(columns))[: len(columns)]
        if all(cell.strip().lstrip("\ufeff") == name for cell, name in zip(cells, names, strict=True)):
            raise ValueError(f"{where}: it repeats the header, as when files are joined; remove that line")
        yield Row(dict(zip(columns, cells, strict=True)), where)
