"""Fitting temperatures and histogram bins, each to the finest group of questions that has enough cases."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from ..calibration_openjev import bucket
from .metrics import ECE_BINS, Scores, by_width
from .predictions import Item

TEMPERATURE_RANGE = (0.05, 20.0)
TYPE_CASES, BUCKET_CASES = 30, 100  # the fewest that earn a temperature of their own
BINNING_CASES, BIN_CASES = 200, 50  # the fewest to bin at all, and for each bin


def groups(items: Sequence[Item], type_cases: int, bucket_cases: int) -> Iterator[tuple[str, list[int], int]]:
    """The key, the questions and the number of cases of each type, and then each bucket, that is large enough."""
    types, buckets = defaultdict(list), defaultdict(list)
    for index, item in enumerate(items):
        types[item.truth.type].append(index)
        buckets[bucket(item.truth.type, len(item.names))].append(index)
    for members, fewest in ((types, type_cases), (buckets, bucket_cases)):
        for key, indices in members.items():
            is_whole_type = members is buckets and indices == types[key.partition(":")[0]]
            if not is_whole_type and (cases := len({items[index].case for index in indices})) >= fewest:
                yield key, indices, cases


def fit_temperatures(items: Sequence[Item], logits: Sequence[Sequence[float]]) -> dict[str, float]:
    temperatures = {"default": fit_temperature(logits, [item.truth.target for item in items])}
    for key, indices, _ in groups(items, TYPE_CASES, BUCKET_CASES):
        coarser = temperatures.get(key.partition(":")[0], temperatures["default"])
        targets = [items[index].truth.target for index in indices]
        temperatures[key] = fit_temperature([logits[index] for index in indices], targets, coarser)
    return temperatures


def fit_temperature(logits: Sequence[Sequence[float]], targets: Sequence[Sequence[float]], near: float = 1.0) -> float:
    """The temperature of least log loss, under a standard normal prior on ln(T / near).

    A few dozen questions outweigh the prior. Without it, a handful that are all right would send T to zero.
    """
    blocks = [
        (np.array([logits[index] for index in indices]), np.array([targets[index] for index in indices]))
        for indices in by_width(logits)
    ]

    def loss(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        misfit = -sum((target * log_softmax(z * scale, axis=1)).sum() for z, target in blocks)
        return misfit + (log_temperature - np.log(near)) ** 2 / 2

    best = minimize_scalar(loss, bounds=np.log(TEMPERATURE_RANGE), method="bounded", options={"xatol": 1e-4})
    return round(float(np.exp(best.x)), 4)


def fit_binning(items: Sequence[Item], scores: Scores) -> dict[str, dict[str, list[float]]]:
    """Bins of about equal counts over the top probability, each valued at how often its answers were right."""
    binning = {}
    for key, indices, cases in groups(items, BINNING_CASES, BINNING_CASES):
        top, agreement = scores.top[indices], scores.agreement[indices]
        steps = np.linspace(0, 1, min(cases // BIN_CASES, ECE_BINS) + 1)[1:-1]
        # Edges lie between observed values, so that no bin is empty and rounding moves no repeated answer across one.
        distinct = np.unique(top.round(5))
        below = np.unique(np.searchsorted(distinct, np.quantile(top.round(5), steps, method="lower")))
        below = below[below < len(distinct) - 1]
        edges = (distinct[below] + distinct[below + 1]) / 2
        bins = np.searchsorted(edges, top)
        # Half an answer each way keeps a bin with no errors from claiming certainty.
        values = (np.bincount(bins, agreement, len(edges) + 1) + 0.5) / (np.bincount(bins, None, len(edges) + 1) + 1)
        binning[key] = {"edges": edges.tolist(), "values": values.tolist()}
    return binning
