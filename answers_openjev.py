"""From a question's probabilities to its answer, in Jev's fields."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from .questions_openjev import Question, QuestionType

Answer: TypeAlias = dict[str, Any]
Confidence: TypeAlias = Callable[[Sequence[float], QuestionType], float]
CostTable: TypeAlias = Mapping[str, Mapping[str, float]]  # by action, then by the option that proves right

JEV_FIELDS = ("type", "choice", "score", "noul", "probabilities", "legend", "confidence")


def jev_confidence(p: Sequence[float], kind: QuestionType) -> float:
    """For a choice, the top probability's lead over chance. For a score, how tightly `p` gathers at its mode."""
    n = len(p)
    if kind == "score":
        mode = p.index(max(p))
        return 1 - sum(share * abs(level - mode) for level, share in enumerate(p)) / (n * n // 4 / n)
    return (max(p) - 1 / n) / (1 - 1 / n)


def entropy_confidence(p: Sequence[float], kind: QuestionType) -> float:
    """One minus the entropy, as a share of the largest entropy possible."""
    return 1 + sum(share * math.log(share) for share in p if share) / math.log(len(p))


CONFIDENCES: dict[str, Confidence] = {
    "jev": jev_confidence,
    "entropy": entropy_confidence,
    "top": lambda p, kind: max(p),
}


def confidence_named(name: str) -> Confidence:
    if name not in CONFIDENCES:
        raise ValueError(f"unknown confidence {name!r}; use one of {', '.join(map(repr, CONFIDENCES))}")
    return CONFIDENCES[name]


def softmax(logits: Sequence[float], temperature: float = 1.0) -> list[float]:
    """In double precision, so that even 255 probabilities sum to 1."""
    top = max(logits)
    weights = [math.exp((logit - top) / temperature) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def make_answer(question: Question, p: Sequence[float], confidence: Confidence = jev_confidence) -> Answer:
    if question.type == "noul":
        return {"type": "noul", "noul": p[1]}
    keys = question.keys
    answer: Answer = {"type": question.type}
    if question.type == "choice":
        answer["choice"] = keys[p.index(max(p))]
    else:
        answer["score"] = min(sum(level * share for level, share in enumerate(p)), len(p) - 1.0)
        answer["legend"] = {key: option.name for key, option in zip(keys, question.options, strict=True)}
    answer["probabilities"] = dict(zip(keys, p, strict=True))
    answer["confidence"] = min(1.0, max(0.0, confidence(p, question.type))) if len(p) > 1 else 1.0
    return answer


def least_cost_action(answer: Answer, costs: CostTable) -> dict[str, Any]:
    """The `action` of least expected cost, and the `expected_costs` of them all. The first action wins a tie."""
    p = {"false": 1 - answer["noul"], "true": answer["noul"]} if answer["type"] == "noul" else answer["probabilities"]
    check_costs(costs, list(p))
    expected = {action: sum(share * row[key] for key, share in p.items()) for action, row in costs.items()}
    return {"action": min(expected, key=expected.__getitem__), "expected_costs": expected}


def check_costs(costs: CostTable, keys: Sequence[str]) -> None:
    if not isinstance(costs, Mapping) or not costs:
        raise ValueError("a cost table must map each action to its cost under each option")
    for action, row in costs.items():
        if not isinstance(row, Mapping) or set(row) != set(keys):
            raise ValueError(f"the action {action!r} needs one cost for each of the options {list(keys)}")
        if not all(isinstance(cost, int | float) and math.isfinite(cost) for cost in row.values()):
            raise ValueError(f"the costs of the action {action!r} must be finite numbers")
