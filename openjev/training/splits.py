"""Rows for selection, calibration and a final test, set apart before training."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..data import Example, read_examples
from ..evaluation.overlap import digest, state_keys
from .rows import Subset


class Splits(NamedTuple):
    train: Subset
    selection: Subset
    calibration: Subset
    test: Subset


def split_examples(
    examples: Any,
    *,
    selection: float = 0.1,
    calibration: float = 0.1,
    test: float = 0.1,
    by: str | None = None,
    max_rows: int | None = None,
    seed: int = 0,
) -> Splits:
    """Set rows apart before training. Equal states never lie in two parts.

    Args:
        selection, calibration, test: About what share of the rows each part gets.
        by: A column whose values stay whole, to hold out tasks or domains. A state that occurs under values in
            several parts is kept in only one of them, and never in `train`.
        max_rows: The most rows in each held-out part.
    """
    rows, shares = read_examples(examples), {"test": test, "calibration": calibration, "selection": selection}
    if min(shares.values()) < 0 or sum(shares.values()) >= 1:
        raise ValueError(f"the held-out shares must be at least 0 and leave rows to train on, not {shares}")
    cases = state_keys(rows)
    keys = cases if by is None else np.fromiter((_value_of(row, by) for row in rows), np.int64, len(rows))
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    if len(sizes) <= (needed := sum(share > 0 for share in shares.values())):
        what = "states" if by is None else f"values of {by!r}"
        raise ValueError(f"holding rows out takes at least {needed + 1} different {what}, and there are {len(sizes)}")

    rng = np.random.default_rng(seed)
    free_groups, free_rows, parts = rng.permutation(len(sizes)), np.ones(len(rows), bool), {}
    for name, share in shares.items():
        wanted = share * len(rows) if by or not max_rows else min(share * len(rows), max_rows)
        taken = _fill(free_groups, sizes, wanted) if share else free_groups[:0]
        free_groups = free_groups[~np.isin(free_groups, taken)]
        inside = np.isin(groups, taken)
        members = np.flatnonzero(inside & free_rows)
        free_rows &= ~(inside | np.isin(cases, cases[members]))
        parts[name] = Subset(rows, np.sort(rng.permutation(members)[:max_rows]))
    if not free_rows.any():
        raise ValueError("no rows are left to train on; hold out smaller shares")
    return Splits(train=Subset(rows, np.flatnonzero(free_rows)), **parts)


def _value_of(example: Example, column: str) -> int:
    if column not in example.columns:
        raise ValueError(f"{example.place or 'a row'} has no column {column!r}; it has {list(example.columns)}")
    return digest(repr(example.columns[column]))


def _fill(groups: np.ndarray, sizes: np.ndarray, wanted: float) -> np.ndarray:
    """The first groups that together come to about `wanted` rows, passing over any far too large by itself."""
    fitting = groups[sizes[groups] <= max(1.5 * wanted, sizes[groups].min())]
    middles = np.cumsum(sizes[fitting]) - sizes[fitting] / 2
    return fitting[: max(1, int((middles < wanted).sum()))]
