"""Applies the calibration that a checkpoint carries. Fitting one is the installed package's job."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .answers_openjev import Answer, Confidence, CostTable, least_cost_action, make_answer, softmax
from .questions_openjev import Question

LEAST_LEAD = 1e-6  # over chance, so that binning never leaves the top option in a tie


def bucket(kind: str, option_count: int) -> str:
    """Questions of one type and of about the same width share a calibration."""
    size = "2" if option_count <= 2 else "3-5" if option_count <= 5 else "6-10" if option_count <= 10 else "11+"
    return f"{kind}:{size}"


def finest(table: Mapping[str, Any], kind: str, option_count: int, fallback: Any = None) -> Any:
    """The entry for a question's bucket, or else for its type, or else the default one."""
    if table:
        for key in (bucket(kind, option_count), kind, "default"):
            if key in table:
                return table[key]
    return fallback


@dataclass(frozen=True)
class Calibration:
    """The `calibration` entry of a config.

    The first four tables are keyed by bucket ("choice:3-5"), by type ("choice") or by "default"; the finest applies.

    Args:
        temperatures: What the logits are divided by.
        binning: `{"edges": [...], "values": [...]}`. The top probability becomes the value of its bin. A bin holds its
            upper edge, and there is one more value than there are edges.
        thresholds: An answer abstains if its top probability is lower. Under None it always does.
        set_thresholds: A prediction set holds the top option and every other that is at least this probable.
        costs: Cost tables by question id. One applies if the question has the options that it names.
        fitted: A record of how all this was fitted, which changes no answer.
    """

    temperatures: dict[str, float] = field(default_factory=dict)
    binning: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    thresholds: dict[str, float | None] = field(default_factory=dict)
    set_thresholds: dict[str, float] = field(default_factory=dict)
    costs: dict[str, CostTable] = field(default_factory=dict)
    fitted: dict[str, Any] = field(default_factory=dict)

    def temperature(self, kind: str, option_count: int) -> float:
        return finest(self.temperatures, kind, option_count, 1.0)

    def probabilities(self, kind: str, logits: Sequence[float]) -> list[float]:
        p = softmax(logits, self.temperature(kind, len(logits)))
        if bins := finest(self.binning, kind, len(p)):
            return _with_top(p, bins["values"][bisect_left(bins["edges"], max(p))])
        return p

    def abstains(self, kind: str, p: Sequence[float]) -> bool:
        threshold = finest(self.thresholds, kind, len(p), 0.0)
        return threshold is None or max(p) < threshold

    def prediction_set(self, kind: str, p: Sequence[float]) -> list[int]:
        """The options that cannot be ruled out, most probable first."""
        least = min(finest(self.set_thresholds, kind, len(p), 0.0), max(p))
        return sorted((index for index, share in enumerate(p) if share >= least), key=lambda index: -p[index])

    def answer(self, question: Question, logits: Sequence[float], confidence: Confidence) -> Answer:
        p = self.probabilities(question.type, logits)
        answer = make_answer(question, p, confidence)
        if self.thresholds:
            answer["abstained"] = self.abstains(question.type, p)
        if self.set_thresholds:
            keys = question.keys
            answer["prediction_set"] = [keys[index] for index in self.prediction_set(question.type, p)]
        costs = self.costs.get(question.id)
        if costs and set(next(iter(costs.values()))) == set(question.keys):
            answer |= least_cost_action(answer, costs)
        return answer


def without_fits(calibration: Mapping[str, Any]) -> dict[str, Any]:
    """What is left of a config's calibration once the weights change: the costs, which alone were not fitted to them.

    Training fits the raw logits, so an earlier temperature would only distort them.
    """
    return {"costs": calibration["costs"]} if "costs" in calibration else {}


def _with_top(p: list[float], value: float) -> list[float]:
    """Move the top probability to `value`, and keep the order of the options."""
    top, chance = max(p), 1 / len(p)
    if len(p) == 1 or p.count(top) > 1 or top <= chance:
        return p
    value = max(value, chance + LEAST_LEAD)
    if value > top:
        rest = [share * (1 - value) / (1 - top) for share in p]
    else:  # Scaling the others up could lift one above the top, so they move towards chance with it.
        rest = [chance + (share - chance) * (value - chance) / (top - chance) for share in p]
    rest[p.index(top)] = value
    return rest
