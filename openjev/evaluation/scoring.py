"""`evaluate`: score a model on labelled examples, beside its raw self, a state-blind prior and any rival."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..calibration_openjev import Calibration
from ..data import read_examples
from . import details
from .intervals import estimate, resample
from .metrics import Scores, score_questions
from .overlap import trained_rows
from .predictions import Item, list_items, place_of, run_model
from .prior import prior_probabilities

MOST_DEFAULT_GROUPS = 100


def evaluate(
    model: Any,
    examples: Any,
    *,
    by: str | Sequence[str] | None = None,
    against: Any = None,
    case: str | None = None,
    truncate: bool = False,
    seed: int = 0,
    **reading: Any,
) -> dict[str, Any]:
    """Score the probabilities that `decide` returns.

    Args:
        examples: Anything that `read_examples` takes. `reading` holds its keywords, such as `text` and `label`.
        by: Columns to break the scores down by; "question" and "type" serve too. By default `source` if there is such
            a column, and otherwise the question.
        against: Another model, to compare on the same rows.
        case: A column whose equal values mark rows that are not independent, such as a customer's id.
        truncate: Cut too long an input rather than count it as a failure.

    Returns:
        A dict fit for JSON and for `write_report`. `accuracy`, `brier`, `log_loss` and `ece` are at its top level.
    """
    examples = read_examples(examples, **reading)
    columns = [by] if isinstance(by, str) else by
    items = list_items(examples, case, ["source"] if columns is None else columns)
    groupings = _default_grouping(items) if columns is None else {name: _group(items, name) for name in columns}
    truths, kinds = [item.truth for item in items], [item.truth.type for item in items]

    calibration = Calibration(**model.config.calibration)
    run = run_model(model, (example.request for example in examples), len(items), truncate)
    probabilities = run.probabilities(kinds, calibration)
    scores = score_questions(probabilities, truths)
    is_raw = not (calibration.temperatures or calibration.binning)
    beside = {
        "raw": scores if is_raw else score_questions(run.probabilities(kinds, Calibration()), truths),
        "prior": score_questions(prior_probabilities(items), truths),
    }
    if against is not None:
        rival = run_model(against, (example.request for example in examples), len(items), truncate)
        rival_calibration = Calibration(**against.config.calibration)
        beside["against"] = score_questions(rival.probabilities(kinds, rival_calibration), truths)

    cases = np.array([item.case for item in items])

    def summary(indices: Sequence[int]) -> dict[str, Any]:
        own = np.array(indices)
        return _summary(scores[own], {name: other[own] for name, other in beside.items()}, cases[own], seed)

    result = summary(range(len(items)))
    for entry, curves in ((result, scores), *((result[name], other) for name, other in beside.items())):
        entry |= {"reliability": details.reliability(curves), "risk_coverage": details.risk_coverage(curves)}
    return result | {
        "truncated": run.truncated,
        "trained_rows": int(trained_rows(model, examples).sum()),
        **details.policies(calibration, items, probabilities, scores),
        "by": {name: {value: summary(own) for value, own in groups.items()} for name, groups in groupings.items()},
        "thresholds": details.threshold_table(scores),
        "confusions": details.confusions(items, scores),
        "mistakes": details.mistakes(examples, items, scores),
        "failures": [
            {"place": place_of(examples, items[index].row), "question": items[index].id, "reason": reason}
            for index, reason in run.failures.items()
        ],
    }


def _summary(scores: Scores, beside: dict[str, Scores], cases: np.ndarray, seed: int) -> dict[str, Any]:
    resamples = resample(cases, seed)
    own = estimate(scores, resamples)
    result = own.to_dict()
    result |= {"questions": len(scores), "cases": len(set(cases)), "failed": int(scores.failed.sum())}
    for name, other_scores in beside.items():
        other = estimate(other_scores, resamples)
        result[name] = other.to_dict()
        if name == "against":
            result[name]["failed"] = int(other_scores.failed.sum())
            result["difference"] = (own - other).to_dict()
    return result


def _default_grouping(items: Sequence[Item]) -> dict[str, dict[str, list[int]]]:
    name = "source" if any("source" in item.columns for item in items) else "question"
    groups = _group(items, name)
    return {name: groups} if 1 < len(groups) <= MOST_DEFAULT_GROUPS else {}


def _group(items: Sequence[Item], name: str) -> dict[str, list[int]]:
    if any(name in item.columns for item in items):
        values = [item.columns.get(name, "") for item in items]
    elif name in ("question", "type"):
        values = [item.id if name == "question" else item.truth.type for item in items]
    else:
        raise ValueError(f"there is no column {name!r} to group by; name another column, 'question' or 'type'")
    groups = defaultdict(list)
    for index, value in enumerate(values):
        groups[value].append(index)
    return dict(sorted(groups.items()))
