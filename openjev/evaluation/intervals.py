"""Bootstrap intervals. Cases are resampled whole, since the questions of one case tend to go wrong together."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .metrics import Scores, Tally, measure, summarise

RESAMPLES = 1000
PERCENTILES = (2.5, 97.5)
# More cases than this are dealt at random into this many blocks, which are as independent as the cases were.
MOST_BLOCKS = 1000
MOST_RANKS = 100  # steps in a resample's risk-coverage curve


class Estimate(NamedTuple):
    """Metrics, and their values in each resample."""

    values: dict[str, float]
    draws: dict[str, np.ndarray]

    def __sub__(self, other: Estimate) -> Estimate:
        """A paired difference, given that both came from the same resamples."""
        return Estimate(
            {name: value - other.values[name] for name, value in self.values.items()},
            {name: draws - other.draws[name] for name, draws in self.draws.items()},
        )

    def to_dict(self) -> dict[str, Any]:
        return {**self.values, "intervals": {name: interval(draws) for name, draws in self.draws.items()}}


def resample(cases: np.ndarray, seed: int) -> Tally | None:
    """Resamples of the cases, given each question's case. One case says nothing of its spread, and gives None."""
    distinct, owners = np.unique(cases, return_inverse=True)
    if len(distinct) < 2:
        return None
    random, count = np.random.default_rng(seed), min(len(distinct), MOST_BLOCKS)
    blocks = random.permutation(len(distinct)) % count
    drawn = random.integers(count, size=(RESAMPLES, count)) + count * np.arange(RESAMPLES)[:, None]
    weights = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
    return Tally(blocks[owners], weights.astype(float))


def estimate(scores: Scores, resamples: Tally | None) -> Estimate:
    values = summarise(scores)
    if resamples is None:
        return Estimate(values, {})
    draws = measure(scores, resamples, MOST_RANKS)
    # Resampling inflates ECE and the coarser curve shifts AURC, so these keep their spread and are centred again.
    for name in ("ece", "aurc"):
        draws[name] = (draws[name] - np.median(draws[name]) + values[name]).clip(0, 1)
    return Estimate(values, draws)


def interval(draws: np.ndarray) -> list[float]:
    return np.percentile(draws[~np.isnan(draws)], PERCENTILES).tolist()
