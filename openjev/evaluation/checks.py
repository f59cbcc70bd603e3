"""`check`: do answers stay put when they should, and move when they should?"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..calibration_openjev import Calibration
from ..data import Example, read_examples
from .intervals import interval, resample
from .predictions import place_of, run_model
from .probes import Ask, Probe, generated_probes, paired_probes

# What each check expects of the answer: to stay, to move, or to follow the change to a new right option.
EXPECTATIONS = {
    "options_permuted": "stay",
    "question_added": "stay",
    "text_appended": "stay",
    "paraphrase": "stay",
    "state_removed": "move",
    "state_swapped": "move",
    "question_swapped": "move",
    "right_option_removed": "follow",
    "contrast": "follow",
}
NOTICEABLE_SHIFT, NOTICEABLE_CHANGES = 0.05, 0.1
LEAST_FOLLOWED = 0.5


class Outcome(NamedTuple):
    """A probe and its two answers, both in the option order of the first."""

    probe: Probe
    before: np.ndarray
    after: np.ndarray
    picks: tuple[int, int]


def check(
    model: Any,
    examples: Any,
    *,
    limit: int | None = 100,
    pairs: str | None = None,
    truncate: bool = False,
    seed: int = 0,
    **reading: Any,
) -> dict[str, Any]:
    """Change labelled examples in ways that should and should not matter, and measure how the answers move.

    Args:
        examples: Anything that `read_examples` takes. `reading` holds its keywords, such as `text` and `label`.
        limit: How many rows to draw at random, or None for all. Each is asked in about nine ways.
        pairs: A column whose equal values mark your own paraphrases and contrasts. All such rows are asked, whatever
            the `limit`.
        truncate: Cut too long an input rather than count it as a failure.

    Returns:
        A dict fit for JSON: the `checks` that applied, by name, and the names of those `flagged`.
    """
    if limit is not None and limit < 1:
        raise ValueError(f"the limit must be at least 1 row, not {limit}")
    examples = read_examples(examples, **reading)
    chance = random.Random(seed)
    rows = sorted(chance.sample(range(len(examples)), min(limit or len(examples), len(examples))))
    probes = [
        *(paired_probes(examples, pairs) if pairs else ()),
        *generated_probes({row: examples[row] for row in rows}, chance),
    ]
    if not probes:
        raise ValueError("there is nothing to check; give a question with at least two options")
    outcomes, failures = _run(model, probes, truncate)
    failed = [{"check": probe.check, "place": place_of(examples, probe.row), "reason": why} for probe, why in failures]
    if not outcomes:
        raise ValueError(f"the model answered none of the examples; {failed[0]['place']}: {failed[0]['reason']}")
    checks = {name: _summary(name, outcomes[name], examples, seed) for name in EXPECTATIONS if name in outcomes}
    flagged = [name for name, summary in checks.items() if summary["flagged"]]
    return {"rows": len(rows), "checks": checks, "flagged": flagged, "failed": len(failed), "failures": failed}


def _run(model: Any, probes: list[Probe], truncate: bool) -> tuple[dict[str, list[Outcome]], list[tuple[Probe, str]]]:
    """Ask each request once, however many probes share it."""
    requests = {id(ask.request): ask.request for probe in probes for ask in (probe.before, probe.after)}
    starts, kinds = {}, list[str]()
    for key, request in requests.items():
        starts[key] = len(kinds)
        kinds += [question.type for question in request.questions]
    run = run_model(model, requests.values(), len(kinds), truncate)
    probabilities = run.probabilities(kinds, Calibration(**model.config.calibration))

    def index(ask: Ask) -> int:
        return starts[id(ask.request)] + ask.position

    outcomes, failures = defaultdict(list), []
    for probe in probes:
        before, after = probabilities[index(probe.before)], probabilities[index(probe.after)]
        if before is None or after is None:
            failures.append((probe, run.failures[index(probe.before if before is None else probe.after)]))
            continue
        aligned = np.zeros(len(before))
        aligned[list(probe.origins)] = after
        picks = int(np.argmax(before)), probe.origins[int(np.argmax(after))]
        outcomes[probe.check].append(Outcome(probe, np.array(before), aligned, picks))
    return outcomes, failures


def _summary(name: str, outcomes: list[Outcome], examples: Sequence[Example], seed: int) -> dict[str, Any]:
    expected, probes = EXPECTATIONS[name], [outcome.probe for outcome in outcomes]
    shifts = np.array([np.abs(outcome.before - outcome.after).sum() / 2 for outcome in outcomes])
    picks = np.array([outcome.picks for outcome in outcomes])
    right = picks == [(probe.before.right, probe.origins[probe.after.right]) for probe in probes]
    resamples = resample(np.array([probe.row for probe in probes]), seed)
    worst = probes[shifts.argmax() if expected == "stay" else shifts.argmin()]
    summary: dict[str, Any] = {
        "expected": expected,
        "questions": len(outcomes),
        "shift": float(shifts.mean()),
        "shift_interval": interval(resamples.mean(shifts)) if resamples else None,
        "largest_shift": float(shifts.max()),
        "changed": float(np.mean(picks[:, 0] != picks[:, 1])),
        "accuracy_before": float(right[:, 0].mean()),
        "accuracy_after": float(right[:, 1].mean()),
        "worst": {"place": place_of(examples, worst.row), "question": worst.before.question.id},
    }
    if name == "options_permuted":
        summary["first_option_gain"] = float(np.mean([_first_option_gain(outcome) for outcome in outcomes]))
    if expected == "follow":
        # Only an answer that was right has anywhere to follow from.
        followed = float(right[right[:, 0], 1].mean()) if right[:, 0].any() else 0.0
        return summary | {"followed": followed, "flagged": followed < LEAST_FOLLOWED}
    moved = summary["shift"] > NOTICEABLE_SHIFT or summary["changed"] > NOTICEABLE_CHANGES
    return summary | {"flagged": moved != (expected == "move")}


def _first_option_gain(outcome: Outcome) -> float:
    """The probability that an option has in first place, less what it has elsewhere."""
    change = outcome.after - outcome.before
    return (change[outcome.probe.origins[0]] - change[0]) / 2
