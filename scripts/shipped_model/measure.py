"""Measure a model on the sets of the shipped model's card, and print the card's tables."""

from __future__ import annotations

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from openjev.cli.options import add_model_options, load_model
from openjev.data import read_examples
from openjev.data.files import read_json, write_json
from openjev.evaluation import evaluate

from .generators import Row, generate
from .mixture import read_sources, sample
from .probes import probes

Figures = dict[str, Any]

METRICS = ("accuracy", "log_loss", "ece")
STATE_TOKENS = (100, 500, 2000, 4000)


def on_sources(model: Any, rows: list[Row]) -> Figures:
    result = evaluate(model, rows, by="source")

    def brief(scores: Figures) -> Figures:
        own = {name: [scores[name], *scores["intervals"][name]] for name in METRICS}
        prior = {name: scores["prior"][name] for name in METRICS}
        return own | {"prior": prior, "questions": scores["questions"], "failed": scores["failed"]}

    sources = {name: brief(scores) for name, scores in result["by"]["source"].items()}
    # Sources are sampled independently, so the squares of their margins add.
    mean = sum(own["accuracy"][0] for own in sources.values()) / len(sources)
    margin = math.hypot(*((own["accuracy"][2] - own["accuracy"][1]) / 2 for own in sources.values())) / len(sources)
    prior = sum(own["prior"]["accuracy"] for own in sources.values()) / len(sources)
    return {"mean": [mean, mean - margin, mean + margin], "mean_prior": prior, "all": brief(result), "sources": sources}


def all_right(model: Any, rows: Iterable[Row], column: str) -> Figures:
    """For each value of `column`, and in all, the share of cases with no wrong answer: pairs, or else rows."""
    cases: dict[tuple[str, str], bool] = defaultdict(lambda: True)
    for row in rows:  # One at a time, so that rows which share a long state find it in the model's cache.
        [example] = read_examples([row])
        [logits] = model.predict([model.encode(example.request)])
        right = [own.index(max(own)) == answer for own, answer in zip(logits, example.answers, strict=True)]
        cases[row[column], row["pair"] or row["id"]] &= right[0] if row["pair"] else all(right)
    groups = defaultdict(list)
    for (group, _), passed in sorted(cases.items()):
        groups[group].append(passed)
    return {group: share(passed) for group, passed in {"all": list(cases.values()), **groups}.items()}


def share(passed: Sequence[bool]) -> Figures:
    low, high = binomtest(sum(passed), len(passed)).proportion_ci(method="wilson")
    return {"share": [sum(passed) / len(passed), low, high], "cases": len(passed)}


def first_questions(rows: Iterable[Row]) -> Iterator[Row]:
    """Only `q0` differs within a contrast pair."""
    for row in rows:
        yield row | {key: {"q0": row[key]["q0"]} for key in ("questions", "answers")} | {"targets": None}


def measurements(model: Any, arguments: argparse.Namespace) -> dict[str, Callable[[], Figures]]:
    def sources(folder: str) -> dict[str, list[Row]]:
        return read_sources(arguments.data / folder)

    def pairs(split: str) -> Figures:
        return all_right(model, first_questions(generate(split, 2 * arguments.pairs)), "template")

    def count_tokens(text: str) -> int:
        return len(model.tokenizer.encode_text(text))

    return {
        "test": lambda: on_sources(model, sample(sources("test"), arguments.rows)),
        "transfer": lambda: on_sources(model, [row for rows in sources("transfer").values() for row in rows]),
        "banking77": lambda: on_sources(model, sample({"banking77": sources("test")["banking77"]}, arguments.banking)),
        "held_out_templates": lambda: pairs("held_out_templates"),
        "held_out_domains": lambda: pairs("held_out_domains"),
        "probes": lambda: all_right(model, probes(lengths=arguments.lengths, measure=count_tokens), "source"),
    }


def table(figures: Figures) -> Iterator[str]:
    def estimate(values: Sequence[float]) -> str:
        return "{:.3f} [{:.3f}, {:.3f}]".format(*values)

    if "sources" not in figures:
        yield "| set | cases | all right |\n|---|---|---|"
        yield from (f"| {name} | {own['cases']} | {estimate(own['share'])} |" for name, own in figures.items())
        return
    yield "| source | questions | accuracy | prior's | log loss | prior's | ECE |\n|---|---|---|---|---|---|---|"
    for name, own in {**figures["sources"], "all questions": figures["all"]}.items():
        accuracy, loss = f"{estimate(own['accuracy'])} | {own['prior']['accuracy']:.3f}", own["log_loss"][0]
        rest = f"{loss:.3f} | {own['prior']['log_loss']:.3f} | {own['ece'][0]:.3f}"
        yield f"| {name} | {own['questions']:,} | {accuracy} | {rest} |"
    yield f"| mean over sources | | {estimate(figures['mean'])} | {figures['mean_prior']:.3f} | | | |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a folder whose test/ and transfer/ have a NAME.jsonl.gz for each source"
    )
    parser.add_argument(
        "--output", type=Path, required=True, help="a folder for the figures; sets found there are kept"
    )
    parser.add_argument("--sets", nargs="+", help="measure only these")
    parser.add_argument("--rows", type=int, default=200, help="rows of each test source")
    parser.add_argument("--banking", type=int, default=3080, help="rows of banking77, when it is measured alone")
    parser.add_argument("--pairs", type=int, default=500, help="contrast pairs in each held-out set")
    parser.add_argument("--lengths", type=int, nargs="+", default=STATE_TOKENS, help="tokens in the long states")
    add_model_options(parser)
    arguments = parser.parse_args(argv)
    available = measurements(model := load_model(arguments), arguments)
    sizes = {key: getattr(arguments, key) for key in ("rows", "banking", "pairs", "lengths")}
    settings = json.dumps([model.name_or_path, model.config.calibration, sizes])
    if not (path := arguments.output / "settings.json").exists():
        write_json(path, settings)
    if read_json(path) != settings:
        parser.error(f"{arguments.output} holds the figures of another model or of other sizes; name another folder")
    if unknown := set(arguments.sets or ()) - available.keys():
        parser.error(f"there is no set {unknown.pop()!r}; use any of {', '.join(available)}")
    for name in arguments.sets or available:
        if not (path := arguments.output / f"{name}.json").exists():
            write_json(path, available[name]())
        print(f"\n{name}\n", *table(read_json(path)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
