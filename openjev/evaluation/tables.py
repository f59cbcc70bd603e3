"""Results as tables of text, which the terminal and the report both show."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

Result: TypeAlias = Mapping[str, Any]

METRIC_NAMES = {
    "accuracy": "Accuracy",
    "brier": "Brier",
    "log_loss": "Log loss",
    "ece": "ECE",
    "aurc": "AURC",
    "hard_accuracy": "Hard accuracy",
    "rps": "RPS",
    "level_error": "Level error",
}
HEADLINE = ("accuracy", "brier", "log_loss", "ece")


class Table(NamedTuple):
    """The first `text_columns` hold words, and the others numbers."""

    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1


def series(result: Result) -> dict[str, Result]:
    """What was scored, by the name that it is shown under."""
    shown = {"Model": result, "Raw": result["raw"], "Prior": result["prior"]}
    return shown | {"Other model": result["against"]} if "against" in result else shown


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _figure(entry: Result, metric: str, spec: str = ".3f") -> str:
    interval = entry["intervals"].get(metric)
    return f"{entry[metric]:{spec}}" + (f" [{interval[0]:{spec}}, {interval[1]:{spec}}]" if interval else "")


def _metrics(result: Result) -> list[str]:
    repeats_accuracy = result.get("hard_accuracy") == result["accuracy"]
    return [name for name in METRIC_NAMES if name in result and not (name == "hard_accuracy" and repeats_accuracy)]


def score_tables(result: Result) -> Iterator[Table]:
    """The overall scores, and any comparison."""
    own = {name: series(result)[name] for name in ("Model", "Raw", "Prior")}
    rows = [[METRIC_NAMES[name], *(_figure(entry, name) for entry in own.values())] for name in _metrics(result)]
    yield Table("Scores, with 95% intervals", ["", *own], rows)
    if "against" in result:
        other, difference = result["against"], result["difference"]
        rows = [
            [METRIC_NAMES[name], _figure(result, name), _figure(other, name), _figure(difference, name, "+.3f")]
            for name in _metrics(result)
        ]
        yield Table("Compared on the same rows", ["", "Model", "Other model", "Paired difference"], rows)


def brief_breakdowns(result: Result) -> Iterator[Table]:
    """A line for each group, which fits a terminal."""
    header = ["", "Count", *(METRIC_NAMES[name] for name in HEADLINE), "Prior acc."]
    for column, groups in result["by"].items():
        rows = [
            [
                value or "(empty)",
                f"{group['questions']:,}",
                *(f"{group[name]:.3f}" for name in HEADLINE),
                f"{group['prior']['accuracy']:.3f}",
            ]
            for value, group in groups.items()
        ]
        yield Table(f"By {column}", header, rows)


def full_breakdowns(result: Result) -> Iterator[Table]:
    """For each group, everything that was scored, with intervals."""
    for column, groups in result["by"].items():
        rows = []
        for value, group in groups.items():
            heading = f"{value or '(empty)'} ({group['questions']:,})"
            for name, entry in series(group).items():
                rows.append([heading if entry is group else "", name, *(_figure(entry, key) for key in HEADLINE)])
        yield Table(f"By {column}", ["", "", *(METRIC_NAMES[name] for name in HEADLINE)], rows, 2)


def remarks(result: Result) -> Iterator[str]:
    """What a reader must know beside the scores."""
    yield f"{result['questions']:,} questions in {result['cases']:,} cases; {result['failed']:,} failed."
    if trained := result.get("trained_rows"):
        yield f"The model was trained on {trained:,} of these rows, so the scores flatter it. Test it on others."
    if result["failures"]:
        first = result["failures"][0]
        yield f"A failure counts as wrong. The first is at {first['place']}: {first['reason']}"
    if failed := result.get("against", {}).get("failed"):
        yield f"The other model failed on {failed:,} questions."
    if result["truncated"]:
        yield f"The input of {result['truncated']:,} questions was cut."
    if own := result.get("abstention"):
        error = f", with {percent(own['error'])} wrong" if own["accepted"] else ""
        yield f"Abstention leaves {percent(own['coverage'])} of the questions answered{error}."
    if sets := result.get("prediction_sets"):
        yield f"Prediction sets cover {percent(sets['coverage'])} of the labels, at a size of {sets['mean_size']:.2f}."


def detail_tables(result: Result) -> Iterator[Table]:
    rows = [
        [f"{row['threshold']:.2f}", f"{row['accepted']:,}", percent(row["coverage"]), percent(row["error"])]
        for row in result["thresholds"]
    ]
    yield Table("Thresholds", ["Top probability at least", "Accepted", "Coverage", "Error among them"], rows)
    rows = [
        [row["question"], row["label"], row["answer"], f"{row['count']:,}", percent(row["count"] / row["of"])]
        for row in result["confusions"]
    ]
    yield Table("Confusions", ["Question", "Label", "Answer", "Count", "Share of the label"], rows, 3)
    fields = ("place", "state", "question", "label", "answer")
    rows = [[*(row[name] for name in fields), f"{row['probability']:.3f}"] for row in result["mistakes"]]
    yield Table("Most confident mistakes", [*map(str.title, fields), "Probability"], rows, len(fields))


def calibration_tables(result: Result) -> Iterator[Table]:
    calibration = result["calibration"]
    rows = [[key, f"{value:.3f}"] for key, value in calibration["temperatures"].items()]
    yield Table("Temperatures", ["Questions", "Temperature"], rows)
    rows = [[METRIC_NAMES[name], f"{result['before'][name]:.3f}", f"{result['after'][name]:.3f}"] for name in HEADLINE]
    yield Table("On the calibration rows", ["", "Before", "After"], rows)
    rows = [
        [
            kind,
            "none" if (threshold := calibration["thresholds"][kind]) is None else f"{threshold:.3f}",
            f"{seen['accepted']:,} of {seen['questions']:,}",
            f"{seen['errors']:,}",
            percent(seen["error_bound"]),
        ]
        for kind, seen in calibration["fitted"].get("held_out", {}).items()
    ]
    if rows:
        yield Table("Abstention, on held-out cases", ["Questions", "Threshold", "Accepted", "Wrong", "Bound"], rows)
    if rows := [[kind, f"{value:.3f}"] for kind, value in calibration.get("set_thresholds", {}).items()]:
        yield Table("Prediction sets", ["Questions", "Least probability"], rows)


def check_table(result: Result) -> Table:
    rows = [
        [
            name.replace("_", " "),
            f"{own['expected']}: {'FLAGGED' if own['flagged'] else 'ok'}",
            f"{own['questions']:,}",
            f"{own['shift']:.3f}",
            percent(own["changed"]),
            percent(own.get("followed")),
        ]
        for name, own in result["checks"].items()
    ]
    return Table("Behaviour checks", ["Change", "Should", "Questions", "Shift", "New pick", "Followed"], rows, 2)


def check_remarks(result: Result) -> Iterator[str]:
    yield f"{result['rows']:,} rows. Shift is the share of the probability that moved, on average."
    if permuted := result["checks"].get("options_permuted"):
        yield f"Standing first changes an option's probability by {permuted['first_option_gain']:+z.3f}."
    for name in result["flagged"]:
        worst = result["checks"][name]["worst"]
        yield f"Flagged: {name.replace('_', ' ')}. See {worst['place']}, question {worst['question']!r}."
    if result["failures"]:
        first = result["failures"][0]
        yield f"{result['failed']:,} comparisons got no answer, the first at {first['place']}: {first['reason']}"
