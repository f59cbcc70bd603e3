"""Proper scoring rules, each least in expectation at the true distribution. They add and scale."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .augmentation import Asked


@dataclass
class Decisions:
    """What a loss may know of its questions, besides their logits.

    Args:
        targets: [questions, width], each row a distribution padded with 0.
        ordered: [questions], true for a score, whose options are levels. By default none is.
        reference: [questions, width], the logits of the frozen model that a KL term stays close to.
        asked: Each question as the model saw it, with its row.
        progress: The share of the run that is done.
    """

    targets: Tensor
    ordered: Tensor | None = None
    reference: Tensor | None = None
    asked: Sequence[Asked] = ()
    progress: float = 0.0


class Loss:
    """Maps logits, [questions, width] with -inf for absent options, to one value for each question."""

    @property
    def needs_reference(self) -> bool:
        return False

    def __call__(self, logits: Tensor, decisions: Decisions) -> Tensor:
        raise NotImplementedError

    def __add__(self, other: Loss) -> Loss:
        return Sum(self.terms + other.terms)

    def __mul__(self, factor: float) -> Loss:
        return Sum(tuple((factor * weight, loss) for weight, loss in self.terms))

    __rmul__ = __mul__

    @property
    def terms(self) -> tuple[tuple[float, Loss], ...]:
        return ((1.0, self),)


@dataclass(frozen=True, repr=False)
class Sum(Loss):
    parts: tuple[tuple[float, Loss], ...]

    @property
    def terms(self) -> tuple[tuple[float, Loss], ...]:
        return self.parts

    @property
    def needs_reference(self) -> bool:
        return any(loss.needs_reference for _, loss in self.parts)

    def __call__(self, logits: Tensor, decisions: Decisions) -> Tensor:
        return torch.stack([weight * loss(logits, decisions) for weight, loss in self.parts]).sum(dim=0)

    def __repr__(self) -> str:
        return " + ".join(repr(loss) if weight == 1 else f"{weight:g} * {loss!r}" for weight, loss in self.parts)


def log_probabilities(logits: Tensor) -> Tensor:
    """The log-softmax, with 0 for absent options so that they drop out of any sum of products."""
    return logits.log_softmax(dim=-1).masked_fill(logits.isneginf(), 0)


@dataclass(frozen=True)
class LogLoss(Loss):
    """Cross-entropy against the whole target distribution. The default, and the hardest on confident mistakes."""

    def __call__(self, logits: Tensor, decisions: Decisions) -> Tensor:
        return -(decisions.targets * log_probabilities(logits)).sum(dim=-1)


@dataclass(frozen=True)
class Brier(Loss):
    """The squared distance to the target. It is bounded, so a wrong label does limited harm."""

    def __call__(self, logits: Tensor, decisions: Decisions) -> Tensor:
        return (logits.softmax(dim=-1) - decisions.targets).square().sum(dim=-1)


@dataclass(frozen=True)
class Spherical(Loss):
    """One minus the spherical score: the target's product with the prediction scaled to unit length."""

    def __call__(self, logits: Tensor, decisions: Decisions) -> Tensor:
        p = logits.softmax(dim=-1)
        return 1 - (decisions.targets * p).sum(dim=-1) / p.norm(dim=-1)


@dataclass(frozen=True)
class RankedProbability(Loss):
    """For scores, where a near miss costs less than a far one. It is 0 for other questions, so add it to a loss."""

    def __call__(self, logits: Tensor, decisions: Decisions) -> Tensor:
        gaps = (logits.softmax(dim=-1) - decisions.targets).cumsum(dim=-1)
        boundaries = (logits.isfinite().sum(dim=-1) - 1).clamp(min=1)
        return gaps.square().sum(dim=-1) / boundaries * (0 if decisions.ordered is None else decisions.ordered)
