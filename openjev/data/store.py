"""Rows kept in an Arrow file on disk, so that memory does not grow with the data."""

from __future__ import annotations

import mmap
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from .rows import Row

T = TypeVar("T")

BATCH_ROWS = 1024


class Mapped(Sequence[T]):
    """`function` of each item, worked out when it is asked for. A slice is as lazy."""

    def __init__(self, function: Callable[[Any], T], items: Any) -> None:
        self.function, self.items = function, items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        item = self.items[index]
        return Mapped(self.function, item) if isinstance(index, slice) else self.function(item)

    def __iter__(self) -> Iterator[T]:
        return map(self.function, self.items)


def on_disk(rows: Iterable[Row]) -> Sequence[Row]:
    """Each row is one binary value, because Arrow's own structs would merge the options of different rows."""
    import pyarrow as pa

    schema, pickled = pa.schema({"row": pa.large_binary()}), map(pickle.dumps, rows)
    with tempfile.TemporaryFile() as file:  # It has no name, so it goes with the process, however that ends.
        with pa.ipc.new_stream(file, schema) as writer:
            while batch := list(islice(pickled, BATCH_ROWS)):
                writer.write_batch(pa.record_batch([batch], schema))
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return Mapped(_unpickle, pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()["row"])


def _unpickle(value: Any) -> Row:
    return pickle.loads(value.as_py())
