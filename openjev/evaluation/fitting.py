"""`calibrate`: fit what a model's probabilities mean, and when it should abstain."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
from transformers.utils import logging

from ..answers_openjev import CostTable, check_costs
from ..calibration_openjev import Calibration
from ..data import Example, read_examples
from ..data.store import Mapped
from ..questions_openjev import QUESTION_TYPES
from .guarantees import fewest_answers, fit_set_threshold, fit_threshold, independent_sample
from .metrics import Scores, score_questions, summarise
from .overlap import trained_rows
from .predictions import Item, list_items, place_of, run_model
from .scaling import BINNING_CASES, fit_binning, fit_temperatures

logger = logging.get_logger(__name__)


class Sample(NamedTuple):
    """Labelled questions that the model answered, and their logits."""

    items: list[Item]
    logits: list[Sequence[float]]

    def take(self, indices: np.ndarray) -> Sample:
        return Sample([self.items[index] for index in indices], [self.logits[index] for index in indices])

    def probabilities(self, calibration: Calibration) -> list[list[float]]:
        return [calibration.probabilities(item.truth.type, row) for item, row in zip(*self, strict=True)]

    def scores(self, calibration: Calibration) -> Scores:
        return score_questions(self.probabilities(calibration), [item.truth for item in self.items])


def calibrate(
    model: Any,
    examples: Any,
    *,
    binning: bool = False,
    threshold: float | None = None,
    target_error: float | None = None,
    confidence: float = 0.95,
    coverage: float | None = None,
    costs: Mapping[str, CostTable] | None = None,
    case: str | None = None,
    truncate: bool = False,
    seed: int = 0,
    **reading: Any,
) -> dict[str, Any]:
    """Fit `model.config.calibration` to labelled examples that the model was not trained on.

    With `target_error` or `coverage`, half of the cases fit the probabilities and the other half set the thresholds.
    Of the data that `openjev train` was given, only the rows that it held out are used.

    Args:
        examples: Anything that `read_examples` takes. `reading` holds its keywords, such as `text` and `label`.
        binning: After the temperature, replace the top probability by the accuracy seen in its histogram bin.
        threshold: Abstain when the top probability is below this.
        target_error: Or fit the thresholds, so that at most this share of accepted answers is wrong.
        confidence: The probability, over the draw of the examples, that `target_error` is kept.
        coverage: Give each answer a prediction set that holds the right option this often.
        costs: `{question id: {action: {option: cost}}}`, to give those answers the action of least expected cost.
        case: A column whose equal values mark rows that are not independent, such as a customer's id.
        truncate: Cut too long an input rather than leave it out.

    Returns:
        The `calibration`, the metrics `before` and `after` it on these examples, and `notes` on what fell short.

    Raises:
        ValueError: If the examples support `target_error` for no type of question. The model is then left as it was.
    """
    _check_settings(threshold, target_error, confidence, coverage)
    notes: list[str] = []
    examples = _without_trained_rows(model, read_examples(examples, **reading), notes)
    items = list_items(examples, case)
    if costs is not None:
        _check_cost_tables(costs, examples, items)
    previous = Calibration(**model.config.calibration)
    sample = _answered(model, examples, items, truncate, notes)

    random = np.random.default_rng(seed)
    fit, held_out = _halve(sample, random) if target_error or coverage else (sample, sample)
    calibration = _fit_probabilities(fit, previous, binning, notes)
    record: dict[str, Any] = {"questions": len(sample.items), "cases": len({item.case for item in sample.items})}
    if threshold is not None:
        calibration.thresholds["default"] = float(threshold)
    draws = _draws_by_type(sample, held_out, random) if target_error or coverage else {}
    if target_error:
        thresholds, evidence = _fit_abstention(calibration, fit, held_out, draws, target_error, confidence, notes)
        calibration.thresholds.update(thresholds)
        record |= {"target_error": target_error, "confidence": confidence, "held_out": evidence}
    if coverage:
        calibration.set_thresholds.update(_fit_sets(calibration, held_out, draws, coverage, notes))
        record["coverage"] = coverage
    for table, feature in (("thresholds", "abstention"), ("set_thresholds", "prediction sets")):
        if getattr(previous, table) and not getattr(calibration, table):
            notes.append(f"the earlier {feature} no longer fitted the probabilities; ask for {feature} again")

    tables = previous.costs if costs is None else dict(costs)
    calibration = replace(calibration, costs=tables, fitted=record)
    model.config.calibration = {name: table for name, table in asdict(calibration).items() if table}
    for note in notes:
        logger.warning(note)
    return {
        "calibration": copy.deepcopy(model.config.calibration),
        "before": summarise(sample.scores(previous)),
        "after": summarise(sample.scores(calibration)),
        "failed": len(items) - len(sample.items),
        "notes": notes,
    }


def _check_settings(
    threshold: float | None, target_error: float | None, confidence: float, coverage: float | None
) -> None:
    if threshold is not None and target_error is not None:
        raise ValueError("give a fixed threshold or a target error, not both")
    if threshold is not None and not 0 <= threshold <= 1:
        raise ValueError(f"the threshold is a probability, from 0 to 1, not {threshold}")
    for name, value in (("target error", target_error), ("confidence", confidence), ("coverage", coverage)):
        if value is not None and not 0 < value < 1:
            raise ValueError(f"the {name} must be above 0 and below 1, not {value}")


def _check_cost_tables(costs: Mapping[str, CostTable], examples: Sequence[Example], items: Sequence[Item]) -> None:
    if not isinstance(costs, Mapping):
        raise ValueError("costs must have the form {question id: {action: {option: cost}}}")
    by_id = {item.id: item for item in items}
    for name, table in costs.items():
        if (item := by_id.get(name)) is None:
            raise ValueError(f"the costs name the question {name!r}, but the examples ask {list(by_id)[:10]}")
        check_costs(table, examples[item.row].request.questions[item.position].keys)


def _without_trained_rows(model: Any, examples: Sequence[Example], notes: list[str]) -> Sequence[Example]:
    unseen = np.flatnonzero(~trained_rows(model, examples)).tolist()
    if not unseen:
        raise ValueError("the model was trained on all of these rows, and is too sure of them; calibrate on others")
    if len(unseen) == len(examples):
        return examples
    notes.append(f"the model was trained on this data, so only the {len(unseen):,} rows held out then were used")
    return Mapped(examples.__getitem__, unseen)


def _answered(model: Any, examples: Sequence[Example], items: list[Item], truncate: bool, notes: list[str]) -> Sample:
    run = run_model(model, (example.request for example in examples), len(items), truncate)
    if run.failures:
        index, reason = next(iter(run.failures.items()))
        first = f"{place_of(examples, items[index].row)}: {reason}"
        if len(run.failures) == len(items):
            raise ValueError(f"the model answered none of the examples; {first}")
        notes.append(f"{len(run.failures):,} questions got no answer and were left out, the first at {first}")
    if run.truncated:
        notes.append(f"the input of {run.truncated:,} questions was cut")
    answered = [item for index, item in enumerate(items) if index not in run.failures]
    return Sample(answered, [row for row in run.logits if row is not None])


def _halve(sample: Sample, random: np.random.Generator) -> tuple[Sample, Sample]:
    distinct, owners = np.unique([item.case for item in sample.items], return_inverse=True)
    if len(distinct) < 2:
        raise ValueError("one case cannot support a guarantee; label more, or use a fixed threshold")
    held = random.permutation(len(distinct))[owners] % 2
    return sample.take(np.flatnonzero(held == 0)), sample.take(np.flatnonzero(held))


def _fit_probabilities(fit: Sample, previous: Calibration, binning: bool, notes: list[str]) -> Calibration:
    temperatures = fit_temperatures(fit.items, fit.logits)
    # These examples say less about a type that they lack than the temperatures that the model came with.
    kinds = {item.truth.type for item in fit.items}
    for kind in sorted({*QUESTION_TYPES} - kinds):
        if "default" in previous.temperatures:
            temperatures[kind] = previous.temperatures["default"]
        temperatures |= {key: value for key, value in previous.temperatures.items() if key.partition(":")[0] == kind}
    calibration = Calibration(temperatures)
    if binning:
        calibration.binning.update(fit_binning(fit.items, fit.scores(calibration)))
        if unbinned := sorted(kinds - set(calibration.binning)):
            notes.append(f"{' and '.join(unbinned)} questions are not binned, which takes {BINNING_CASES} cases to fit")
    return calibration


def _draws_by_type(sample: Sample, held_out: Sample, random: np.random.Generator) -> dict[str, np.ndarray]:
    """For each type in the sample, the indices of independent questions in `held_out`."""
    draws = {}
    for kind in sorted({item.truth.type for item in sample.items}):
        indices = np.flatnonzero([item.truth.type == kind for item in held_out.items])
        draws[kind] = indices[independent_sample([held_out.items[index].case for index in indices], random)]
    return draws


def _fit_abstention(
    calibration: Calibration,
    fit: Sample,
    held_out: Sample,
    draws: dict[str, np.ndarray],
    target_error: float,
    confidence: float,
    notes: list[str],
) -> tuple[dict[str, float | None], dict[str, Any]]:
    """A threshold for each type, and the evidence for it. A type with no evidence always abstains."""
    risk = (1 - confidence) / len(draws)  # The guarantee is for all the types at once.
    guide, scores = fit.scores(calibration), held_out.scores(calibration)
    thresholds: dict[str, float | None] = {"default": None}
    evidence, shortfalls = {}, []
    for kind, indices in draws.items():
        of_kind = np.flatnonzero([item.truth.type == kind for item in fit.items])
        value, accepted, errors, bound = fit_threshold(guide[of_kind], scores[indices], target_error, risk)
        thresholds[kind] = value
        evidence[kind] = {"questions": len(indices), "accepted": accepted, "errors": errors, "error_bound": bound}
        if value is None:
            shortfalls.append(
                f"of {len(indices):,} independent held-out {kind} answers, the {accepted:,} most confident had "
                f"{errors:,} wrong, which bounds the error only at {bound:.1%}"
            )
    if shortfalls:
        message = (
            f"the data cannot support a target error of {target_error * 100:g}% at {confidence * 100:g}% confidence: "
            f"{'; '.join(shortfalls)}. It takes {fewest_answers(target_error, risk):,} accepted answers even if none "
            "is wrong; label more cases, or raise the target"
        )
        if len(shortfalls) == len(draws):
            raise ValueError("; ".join([message, *notes]))  # Rows that were left out may be the cause.
        notes.append(message)
    if unsupported := [kind for kind in QUESTION_TYPES if thresholds.get(kind) is None]:
        notes.append(f"{' and '.join(unsupported)} questions will always abstain, as nothing bounds their error")
    return thresholds, evidence


def _fit_sets(
    calibration: Calibration, held_out: Sample, draws: dict[str, np.ndarray], coverage: float, notes: list[str]
) -> dict[str, float]:
    thresholds = {}
    for kind, indices in draws.items():
        drawn = held_out.take(indices)
        rows = zip(drawn.items, drawn.probabilities(calibration), strict=True)
        thresholds[kind] = fit_set_threshold([min(p[k] for k in item.truth.right) for item, p in rows], coverage)
        if not thresholds[kind]:
            notes.append(
                f"{len(indices):,} independent held-out {kind} answers can rule nothing out at a coverage of "
                f"{coverage * 100:g}%, so those sets hold every option; label more cases, or lower the coverage"
            )
    return thresholds
