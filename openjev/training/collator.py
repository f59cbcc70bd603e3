"""From examples to the packed batches that the model trains on."""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..data.examples import Example
from ..packing_openjev import Batch, Reading
from ..questions_openjev import naming
from .augmentation import Asked, Augmentation


class DecisionCollator:
    """Packs examples, so that each state runs once for all its questions and options. It suits a stock `Trainer`.

    Args:
        truncate: Cut too long a state rather than refuse it.
    """

    def __init__(self, model: Any, truncate: bool = False) -> None:
        self.layout = model.layout
        self.truncate = truncate

    def __call__(self, examples: Sequence[Example]) -> dict[str, Any]:
        batch = Batch.of(reading for example in examples for reading in self.read(example))
        labels = padded((target for example in examples for target in example.targets), 0.0)
        return {"batch": batch, "labels": labels}

    def read(self, example: Example) -> Sequence[Reading]:
        with naming(example.place or "a row"):
            return self.layout.encode(example.request, self.truncate).readings

    def visit(
        self, example: Example, row: int, augmentation: Augmentation, rng: random.Random
    ) -> tuple[list[Asked], Sequence[Reading]]:
        """An example's questions as they are asked this time, and where the model reads each."""
        asked = [augmentation(question, rng) for question in Asked.all_of(example, row)]
        request = replace(example.request, questions=tuple(item.question for item in asked))
        return asked, self.read(replace(example, request=request))


def padded(rows: Iterable[Sequence[float]], fill: float, width: int | None = None) -> Tensor:
    rows = list(rows)
    width = width or max(map(len, rows))
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], dtype=torch.float32)
