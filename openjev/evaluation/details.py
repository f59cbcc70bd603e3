"""What lies behind the metrics: the curves, the threshold table, the confusions and the worst mistakes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..calibration_openjev import Calibration
from ..data import Example
from ..questions_openjev import render
from .metrics import Rows, Scores, confidence_ranks, ece_bins
from .predictions import Item, place_of

THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
CURVE_POINTS = 100
LISTED = 20
EXCERPT = 600  # characters


def reliability(scores: Scores) -> list[dict[str, float]]:
    bins = ece_bins(scores.top)
    return [
        {"questions": len(own), "probability": float(own.top.mean()), "observed": float(own.agreement.mean())}
        for own in (scores[bins == index] for index in np.unique(bins))
    ]


def risk_coverage(scores: Scores) -> list[dict[str, float]]:
    ranks = np.unique(confidence_ranks(scores, CURVE_POINTS), return_inverse=True)[1]
    steps = zip(np.bincount(ranks).cumsum().tolist(), np.bincount(ranks, 1 - scores.accuracy).cumsum(), strict=True)
    return [{"coverage": accepted / len(scores), "risk": float(errors / accepted)} for accepted, errors in steps]


def selection(scores: Scores, accepted: np.ndarray) -> dict[str, Any]:
    accepted = accepted & ~scores.failed
    error = float(1 - scores.accuracy[accepted].mean()) if accepted.any() else None
    return {"accepted": int(accepted.sum()), "coverage": float(accepted.mean()), "error": error}


def threshold_table(scores: Scores) -> list[dict[str, Any]]:
    return [{"threshold": threshold, **selection(scores, scores.top >= threshold)} for threshold in THRESHOLDS]


def policies(calibration: Calibration, items: Sequence[Item], probabilities: Rows, scores: Scores) -> dict[str, Any]:
    """How the model's own abstention and prediction sets fare, if it has them."""
    result = {}
    answers = [(item.truth, p) for item, p in zip(items, probabilities, strict=True)]
    if calibration.thresholds:
        accepted = [p is not None and not calibration.abstains(truth.type, p) for truth, p in answers]
        result["abstention"] = selection(scores, np.array(accepted))
    if calibration.set_thresholds:
        sets = [set(calibration.prediction_set(truth.type, p)) if p else set() for truth, p in answers]
        covered = [options.issuperset(item.truth.right) for item, options in zip(items, sets, strict=True)]
        sizes = [len(options) for options in sets if options] or [0]
        result["prediction_sets"] = {"coverage": float(np.mean(covered)), "mean_size": float(np.mean(sizes))}
    return result


def confusions(items: Sequence[Item], scores: Scores) -> list[dict[str, Any]]:
    """The commonest wrong answers, each with how often its label came up."""
    labels = Counter((item.id, _label(item)) for item in items)
    wrong = Counter(
        (items[index].id, _label(items[index]), items[index].names[scores.pick[index]]) for index in _wrong(scores)
    )
    return [
        {"question": question, "label": label, "answer": answer, "count": count, "of": labels[question, label]}
        for (question, label, answer), count in wrong.most_common(LISTED)
    ]


def mistakes(examples: Sequence[Example], items: Sequence[Item], scores: Scores) -> list[dict[str, Any]]:
    """The most confident wrong answers."""
    wrong, listed = _wrong(scores), []
    for index in wrong[np.argsort(-scores.top[wrong], kind="stable")[:LISTED]]:
        item = items[index]
        request = examples[item.row].request
        listed.append(
            {
                "place": place_of(examples, item.row),
                "state": _excerpt(render(request.state)),
                "question": _excerpt(render(request.questions[item.position].instructions)) or item.id,
                "label": _label(item),
                "answer": item.names[scores.pick[index]],
                "probability": float(scores.top[index]),
            }
        )
    return listed


def _wrong(scores: Scores) -> np.ndarray:
    return np.flatnonzero((scores.accuracy == 0) & ~scores.failed)


def _label(item: Item) -> str:
    return " + ".join(item.names[option] for option in item.truth.right)


def _excerpt(text: str) -> str:
    return text if len(text) <= EXCERPT else text[:EXCERPT] + "…"
