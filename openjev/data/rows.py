"""A row of any source, and how its columns and cells are looked up."""

from __future__ import annotations

import json
import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ..questions_openjev import Content, RequestError, check_content

TEXT_COLUMNS = ("text", "state")
UNNAMED = "Unnamed: "  # Starts the name of a column whose header is empty, as in pandas.
FAULTS_SHOWN = 10


class Columns(dict[str, Any]):
    """Cells by the name of their column, in any letter case."""

    def __missing__(self, name: str) -> Any:
        if (column := find_column(self, name)) is None:
            raise KeyError(name)
        return self[column]

    def __contains__(self, name: Any) -> bool:
        return find_column(self, name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        column = find_column(self, name)
        return default if column is None else self[column]


class Row(NamedTuple):
    """`classes` lists the possible labels of each column whose source declares them."""

    cells: Mapping[str, Any]
    place: str
    classes: Mapping[str, Sequence[str]] | None = None

    def get(self, name: str) -> Any:
        column = find_column(self.cells, name)
        return None if column is None else self.cells[column]

    def has(self, name: str) -> bool:
        return find_column(self.cells, name) is not None

    def others(self, used: Iterable[str]) -> Columns:
        """The remaining cells, for grouping and splitting, where a stray space must not make another group."""
        taken = {find_column(self.cells, name) for name in used}
        cells = ((column, value) for column, value in self.cells.items() if column not in taken)
        return Columns((column, value.strip() if isinstance(value, str) else value) for column, value in cells)


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """What is left of a name without its letter case, stray spaces and other differences that are hard to see."""
    visible = "".join(char for char in unicodedata.normalize("NFKC", name) if unicodedata.category(char) != "Cf")
    return " ".join(visible.split()).casefold()


def as_list(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def listing(names: Iterable[Any], limit: int = 12) -> str:
    shown = [f"{name!r:.60}" for name in names]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" if len(shown) > limit else "")


def cell_text(value: Any) -> str:
    """A cell as it would be typed."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is pandas's empty cell.
        return ""
    if isinstance(value, int | float | Mapping | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def find_column(columns: Mapping[str, Any], name: str) -> str | None:
    """The column of this name, in any letter case."""
    if name in columns.keys():  # noqa: SIM118, since `in` on `Columns` leads back here
        return name
    found = [column for column in columns if fold(str(column)) == fold(name)]
    if len(found) > 1:
        raise RequestError(f"the columns {listing(found)} could each be {name!r}; rename one")
    return found[0] if found else None


def text_columns(row: Row, text: Sequence[str]) -> list[str]:
    """The columns that hold the state: those named in `text`, or else the one called text, or else state."""
    columns = []
    for names in [[name] for name in text] or [list(TEXT_COLUMNS)]:
        found = next(filter(None, (find_column(row.cells, name) for name in names)), None)
        if found is None:
            raise RequestError(
                f"there is no column {names[0]!r}; name the column to read with --text. It has {listing(row.cells)}"
            )
        columns.append(found)
    return columns


def state_of(row: Row, text: Sequence[str]) -> Content:
    """One text column is the state itself. Several make an object, by their names."""
    values = [_trimmed(row.cells[column]) for column in text_columns(row, text)]
    if all(value == "" for value in values):
        raise RequestError("the text is empty; fill it in, or remove the row")
    state = values[0] if len(values) == 1 else dict(zip(text, values, strict=True))
    check_content(state, "the text", ("state",))
    return state


def check_rows(rows: Iterable[Row], check: Callable[[Row], object]) -> None:
    """Run `check` on every row, and report the first few faults together."""
    faults = []
    for row in rows:
        try:
            check(row)
        except RequestError as error:
            faults.append(f"{row.place}: {error}")
            if len(faults) == FAULTS_SHOWN:
                faults.append("(later rows were not checked)")
                break
    if faults:
        raise RequestError("\n".join(faults))


def _trimmed(value: Any) -> Any:
    return value if isinstance(value, Mapping | list | tuple | bytes) else cell_text(value).strip()
