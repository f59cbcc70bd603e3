"""Grade short answers against a rubric, and compare two models with the known grades."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import openjev
from openjev import OpenJevModel
from openjev.data import Example, write_rows
from openjev.evaluation import write_report

HERE = Path(__file__).parent
RUBRIC = json.loads((HERE / "rubric.json").read_text())


def grade(model: OpenJevModel, examples: Sequence[Example]) -> list[dict[str, Any]]:
    """Each answer with its expected grade, from 0 to 2, and the probability that it is on topic."""
    states: list[Any] = [example.request.state for example in examples]
    results = model.decide_batch({"state": state, "questions": RUBRIC} for state in states)
    return [
        state | {"grade": answers["grade"]["score"], "on_topic": answers["on_topic"]["noul"]}
        for state, answers in zip(states, results, strict=True)
    ]


def compare(result: dict[str, Any]) -> None:
    print(f"{'':<10}{'model':>8}{'against':>9}{'prior':>8}   model minus against, with its 95% interval")
    for metric in ("accuracy", "log_loss"):
        own, rival, prior = result[metric], result["against"][metric], result["prior"][metric]
        low, high = result["difference"]["intervals"][metric]
        verdict = "too close to call" if low <= 0 <= high else "they differ"
        difference = f"{own - rival:+.2f} ({low:+.2f} to {high:+.2f})"
        print(f"{metric:<10}{own:>8.2f}{rival:>9.2f}{prior:>8.2f}   {difference}: {verdict}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or a Hub name (default: the shipped model)")
    parser.add_argument("--against", default="cross-encoder/nli-deberta-v3-small", help="the model to compare with")
    parser.add_argument("--output", type=Path, default=Path("runs/grade-answers"))
    arguments = parser.parse_args(argv)

    examples = openjev.read_examples(HERE / "answers.csv", text=["question", "reference", "answer"], questions=RUBRIC)
    model = openjev.load(arguments.model)
    write_rows(arguments.output / "grades.csv", grade(model, examples))

    # Answers on one topic tend to be misjudged together, so the intervals count topics, not rows.
    result = openjev.evaluate(model, examples, against=openjev.load(arguments.against), case="topic")
    compare(result)
    write_report(result, arguments.output / "report.html")
    print(f"Wrote grades.csv and report.html to {arguments.output}")


if __name__ == "__main__":
    main()
