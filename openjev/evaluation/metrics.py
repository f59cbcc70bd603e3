"""The metrics: each question's scores, and how they are summed up. The Trainer and `evaluate.load` use these too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..answers_openjev import softmax
from ..questions_openjev import QUESTION_TYPES

Rows: TypeAlias = Sequence[Sequence[float] | None]  # by question and option; None where the model gave no answer

METRIC_PATH = str(Path(__file__).with_name("decision_metrics"))  # for `evaluate.load`
METRICS = ("accuracy", "brier", "log_loss", "ece", "aurc", "hard_accuracy", "rps", "level_error")
ECE_BINS = 15
LEAST_PROBABILITY = np.finfo(float).eps
TRAINER_PADDING = -100


class Truth(NamedTuple):
    """A question's label. `right` holds the right option, or several that must all come first."""

    type: str
    target: Sequence[float]
    right: tuple[int, ...]


@dataclass(frozen=True)
class Scores:
    """One number for each question in every field, and NaN where a score does not apply.

    Args:
        pick: The most probable option.
        top: Its probability.
        agreement: Its share of the target, which is what `top` claims to predict. For a hard label, 0 or 1.
        hard_accuracy: For hard labels only, and with a tie counted as wrong.
    """

    failed: np.ndarray
    pick: np.ndarray
    top: np.ndarray
    agreement: np.ndarray
    accuracy: np.ndarray
    hard_accuracy: np.ndarray
    brier: np.ndarray
    log_loss: np.ndarray
    rps: np.ndarray
    level_error: np.ndarray

    def __getitem__(self, questions: np.ndarray) -> Scores:
        return Scores(*(getattr(self, field.name)[questions] for field in fields(self)))

    def __len__(self) -> int:
        return len(self.top)


class Tally:
    """Sums over questions, one for each row of `weights`, which says how often each block of questions is counted."""

    def __init__(self, blocks: np.ndarray, weights: np.ndarray) -> None:
        self.blocks, self.weights = blocks, weights

    @classmethod
    def once(cls, count: int) -> Tally:
        return cls(np.zeros(count, dtype=int), np.ones((1, 1)))

    def sums(self, values: np.ndarray, bins: np.ndarray | int = 0) -> np.ndarray:
        """[rows of weights, bins]"""
        blocks, width = self.weights.shape[1], int(np.max(bins)) + 1
        return self.weights @ np.bincount(self.blocks * width + bins, values, blocks * width).reshape(blocks, width)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """[rows of weights], of the values that are not NaN."""
        with np.errstate(invalid="ignore"):
            return (self.sums(np.nan_to_num(values)) / self.sums(~np.isnan(values)))[:, 0]


def by_width(rows: Sequence[Sequence[float]]) -> Iterator[list[int]]:
    """The indices of the rows of each length, so that one wide question does not pad all the others."""
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        groups[len(row)].append(index)
    return iter(groups.values())


def score_questions(probabilities: Rows, truths: Sequence[Truth]) -> Scores:
    """A question with no answer is wrong, and its other scores are those of equal probabilities."""
    if not truths:
        raise ValueError("there is nothing to score; give at least one labelled question")
    columns = {field.name: np.empty(len(truths)) for field in fields(Scores)}
    for indices in by_width([truth.target for truth in truths]):
        scores = _score_block([probabilities[index] for index in indices], [truths[index] for index in indices])
        for name, values in scores.items():
            columns[name][indices] = values
    return Scores(**columns | {"failed": columns["failed"].astype(bool), "pick": columns["pick"].astype(int)})


def _score_block(rows: Rows, truths: Sequence[Truth]) -> dict[str, np.ndarray]:
    target = np.array([truth.target for truth in truths], dtype=float)
    count, width = target.shape
    failed = np.array([row is None for row in rows])
    p = np.array([[1 / width] * width if row is None else row for row in rows], dtype=float)
    right = np.zeros(target.shape, dtype=bool)
    owners = [index for index, truth in enumerate(truths) for _ in truth.right]
    right[owners, [option for truth in truths for option in truth.right]] = True

    pick = p.argmax(axis=1)
    picked = np.arange(count), pick
    several = right.sum(axis=1) > 1
    outranks = np.where(right, p, np.inf).min(axis=1) > np.where(right, -np.inf, p).max(axis=1)
    ordinal = np.array([truth.type == "score" for truth in truths])
    gaps = (p - target).cumsum(axis=1)
    return {
        "failed": failed,
        "pick": pick,
        "top": p[picked],
        "agreement": target[picked] * ~failed,
        "accuracy": np.where(several, outranks, right[picked]) & ~failed,
        "hard_accuracy": np.where(several | (np.count_nonzero(target, axis=1) == 1), outranks & ~failed, np.nan),
        "brier": np.square(p - target).sum(axis=1),
        "log_loss": -(target * np.log(p.clip(LEAST_PROBABILITY))).sum(axis=1),
        "rps": np.where(ordinal, np.square(gaps).sum(axis=1) / max(width - 1, 1), np.nan),
        "level_error": np.where(ordinal, np.abs((p - target) @ np.arange(width)), np.nan),
    }


def ece_bins(top: np.ndarray) -> np.ndarray:
    """Bins of equal width, closed on the right."""
    return np.searchsorted(np.arange(1, ECE_BINS) / ECE_BINS, top)


def confidence_ranks(scores: Scores, most: int | None = None) -> np.ndarray:
    """0 for the most confident questions, and upwards from there. Ties share a rank, and failures come last."""
    _, ranks, counts = np.unique(np.where(scores.failed, 0, -scores.top), return_inverse=True, return_counts=True)
    if most is None or len(counts) <= most:
        return ranks
    return ((counts.cumsum() - counts) * most // len(scores))[ranks]


def measure(scores: Scores, tally: Tally, most_ranks: int | None = None) -> dict[str, np.ndarray]:
    """Every metric that applies, under each weighting of `tally`."""
    ranks = confidence_ranks(scores, most_ranks)
    counts, errors = tally.sums(np.ones(len(scores)), ranks), tally.sums(1 - scores.accuracy, ranks)
    risks = errors.cumsum(axis=1) / counts.cumsum(axis=1).clip(1)
    total = counts.sum(axis=1)
    gaps = tally.sums(scores.top - scores.agreement, ece_bins(scores.top))
    curves = {"ece": np.abs(gaps).sum(axis=1) / total, "aurc": (risks * counts).sum(axis=1) / total}
    return {
        name: curves[name] if name in curves else tally.mean(getattr(scores, name))
        for name in METRICS
        if name in curves or not np.isnan(getattr(scores, name)).all()
    }


def summarise(scores: Scores) -> dict[str, float]:
    return {name: float(values[0]) for name, values in measure(scores, Tally.once(len(scores))).items()}


def truth_of(label: int | Sequence[float], width: int, kind: str = "choice") -> Truth:
    """From the index of the right option, or from a target distribution."""
    if isinstance(label, int):
        if not 0 <= label < width:
            raise ValueError(f"the label {label} is not one of a question's {width} options")
        return Truth(kind, [float(option == label) for option in range(width)], (label,))
    target = [max(share, 0.0) for share in label[:width]]
    if len(target) < width or abs(sum(target) - 1) > 0.02:
        raise ValueError(f"a target must be a distribution over its question's {width} options, not {label!r:.80}")
    return Truth(kind, target, (target.index(max(target)),))


def compute_metrics(eval_prediction: Any) -> dict[str, float]:
    """The metrics of uncalibrated logits, for `Trainer(compute_metrics=...)`.

    Args:
        eval_prediction: Its `predictions` are logits [questions, width], padded with -inf or -100. Its `label_ids` are
            target distributions padded with 0 or -100, or the right options' indices. They may come in a tuple whose
            second item is each question's index in `QUESTION_TYPES`, which adds the metrics of scores.
    """
    logits, labels = eval_prediction[0], eval_prediction[1]
    labels, *rest = labels if isinstance(labels, tuple) else (labels,)
    logits = np.asarray(logits[0] if isinstance(logits, tuple) else logits, dtype=float)
    kinds = [QUESTION_TYPES[int(index)] for index in rest[0]] if rest else ["choice"] * len(logits)
    padding = np.isneginf(logits) | (logits == TRAINER_PADDING)
    widths = (logits.shape[1] - padding[:, ::-1].argmin(axis=1)).tolist()
    finite = np.isfinite(logits.max(axis=1))
    probabilities = [
        softmax(row[:width].tolist()) if ok else None for row, width, ok in zip(logits, widths, finite, strict=True)
    ]
    truths = [truth_of(*question) for question in zip(np.asarray(labels).tolist(), widths, kinds, strict=True)]
    return summarise(score_questions(probabilities, truths))
