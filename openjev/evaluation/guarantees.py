"""Thresholds with finite-sample guarantees: on the error among accepted answers, and on the coverage of sets."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from .metrics import Scores

CANDIDATES = 50


class Threshold(NamedTuple):
    """`value` is None if the target was not met. The rest is of that threshold, or else of the likeliest one."""

    value: float | None
    accepted: int
    errors: int
    bound: float


def independent_sample(cases: Sequence[int], random: np.random.Generator) -> np.ndarray:
    """The indices of at most one question from each case, given each question's case.

    Every question has the same chance, so a case with fewer than the most is sometimes left out. Otherwise the
    guarantee would hold of the average case, and could fail over all the answers given.
    """
    members = defaultdict(list)
    for index, case in enumerate(cases):
        members[case].append(index)
    slots = random.integers(max(map(len, members.values()), default=1), size=len(members))
    return np.array([own[slot] for own, slot in zip(members.values(), slots, strict=True) if slot < len(own)], int)


def error_bound(errors: np.ndarray, accepted: np.ndarray, risk: float) -> np.ndarray:
    """The exact (Clopper-Pearson) upper bound on an error rate, which fails with probability `risk` at most."""
    return np.where(errors < accepted, betaincinv(errors + 1, accepted - errors, 1 - risk), 1.0)


def fewest_answers(target_error: float, risk: float) -> int:
    """How many accepted answers it takes to show the target, if none is wrong."""
    return math.ceil(math.log(risk) / math.log(1 - target_error))


def fit_threshold(guide: Scores, held_out: Scores, target_error: float, risk: float) -> Threshold:
    """The lowest threshold shown to keep the error among accepted answers within the target.

    Thresholds are tested in a fixed sequence, downwards, until one fails, so all the tests together spend `risk` once.
    `guide` chooses the sequence. `held_out` must be independent of it, and its questions of each other.
    """
    levels = np.quantile(guide.top, np.linspace(1, 0, CANDIDATES), method="lower") if len(guide) else []
    candidates = np.unique([*levels, 0.0])[::-1]
    # The highest thresholds accept too few answers to pass, and would end the sequence. Start where it looks safest.
    accepted, errors = _outcomes(guide, candidates) * (len(held_out) / max(len(guide), 1))
    candidates = candidates[error_bound(errors, accepted, risk).argmin() :]

    accepted, errors = _outcomes(held_out, candidates)
    bounds = error_bound(errors, accepted, risk)
    passed = int(np.cumprod(bounds <= target_error).sum())
    last = max(passed - 1, 0)
    value = float(candidates[last]) if passed else None
    return Threshold(value, int(accepted[last]), int(errors[last]), float(bounds[last]))


def fit_set_threshold(right_probabilities: Sequence[float], coverage: float) -> float:
    """Split conformal prediction: a new right option is at least this probable, with probability `coverage`."""
    rank = math.floor((1 - coverage) * (len(right_probabilities) + 1) + 1e-9)  # 1 - 0.9 is a little under 0.1.
    return sorted(right_probabilities)[rank - 1] if 0 < rank <= len(right_probabilities) else 0.0


def _outcomes(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """[2, thresholds]: the answers that each accepts, and the errors among them."""
    accepted = scores.top >= thresholds[:, None]
    return np.array([accepted.sum(axis=1), (accepted & (scores.accuracy == 0)).sum(axis=1)])
