"""Views of a data set that hold indices and numbers, never the rows: subsets, joins and values by option."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..data.examples import Example


class View(Sequence[Any]):
    """A sequence whose items are made when they are asked for."""

    def __init__(self, size: int, item: Callable[[int], Any]) -> None:
        self.size, self.item = size, item

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Subset(self, range(self.size)[index])
        return self.item(range(self.size)[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(self.size))


class Subset(View):
    def __init__(self, examples: Sequence[Any], indices: Any) -> None:
        super().__init__(len(indices), lambda index: examples[int(indices[index])])
        self.indices = indices


def joined(first: Sequence[Example], second: Sequence[Example]) -> Sequence[Example]:
    size = len(first)
    return View(size + len(second), lambda index: first[index] if index < size else second[index - size])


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
