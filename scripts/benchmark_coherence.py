"""Score a served model on the `jevbench` coherence suite, beside a uniform guesser, which that suite rewards."""

from __future__ import annotations

import argparse
import json
from typing import Any

import jevbench

from openjev.cli.options import add_model_options, load_model
from openjev.questions_openjev import parse_request
from openjev.serving import Server, Settings


def guess(state: Any, questions: dict[str, Any]) -> dict[str, Any]:
    answers = {}
    for question in parse_request({"state": state, "questions": questions}).questions:
        shares = dict.fromkeys(question.keys, 1 / len(question.options))
        fields = {"noul": 0.5} if question.type == "noul" else {"probabilities": shares}
        answers[question.id] = {"type": question.type, **fields}
    return answers


def summary(report: Any) -> dict[str, Any]:
    scores = {"overall": report.overall, "interval": report.interval, "dimensions": report.dimensions}
    return scores | {"errors": len(report.errors)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", default="jevbench-mini", help="'examples' is a quick trial")
    parser.add_argument("--clients", type=int, default=4)
    add_model_options(parser)
    arguments = parser.parse_args()

    options = {"suite": arguments.suite, "cache": None}
    with Server(load_model(arguments), Settings(port=0, api_key=None)) as server:
        served = jevbench.systemone(f"{server.url}/v1/systemone", model="jev-latest", api_key_env=None)
        report = jevbench.evaluate(served, concurrency=arguments.clients, progress=True, **options)
    uniform = jevbench.evaluate(jevbench.from_callable(guess, name="uniform"), **options)
    print(json.dumps({"model": summary(report), "uniform": summary(uniform)}, indent=2))


if __name__ == "__main__":
    main()
