"""Views of a data set that hold indices and numbers, never the rows: subsets, joins and values by option."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..data.examples import Example
from ..data.store import Mapped


class Subset(Mapped[Example]):
    def __init__(self, examples: Sequence[Example], indices: Any) -> None:
        super().__init__(lambda index: examples[int(index)], indices)
        self.indices = indices


def joined(first: Sequence[Example], second: Sequence[Example]) -> Sequence[Example]:
    size = len(first)
    return Mapped(lambda index: first[index] if index < size else second[index - size], range(size + len(second)))


@dataclass
class OptionValues:
    """A number for each option of each question of each row, in one flat array."""

    values: array[float] = field(default_factory=lambda: array("f"))
    starts: array[int] = field(default_factory=lambda: array("q"))

    def append(self, row: Iterable[Iterable[float]]) -> None:
        self.starts.append(len(self.values))
        self.values.extend(value for question in row for value in question)

    def of(self, example: Example, row: int, number: int) -> Sequence[float]:
        start = self.starts[row] + sum(map(len, example.targets[:number]))
        return self.values[start : start + len(example.targets[number])]
