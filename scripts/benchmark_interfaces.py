"""Time the shipped model through each interface, and show how time and memory grow with the input."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from benchmarks.memory import watch_peak
from benchmarks.timing import seconds
from benchmarks.workloads import MULTI, SHORT, Requests, generated

import openjev
from openjev import Choice
from openjev.cli import main as command

REQUEST = Path(__file__).resolve().parent.parent / "examples/request.json"
Timings = dict[str, str]


def starting(model: Any) -> Timings:
    """Each in a new process."""
    programs = {
        "openjev --help": ["-m", "openjev", "--help"],
        "import openjev": ["-c", "import openjev"],
        "import Transformers' DeBERTa": ["-c", "from transformers import DebertaV2Model"],
        "import openjev.load": ["-c", "from openjev import load"],
        "openjev decide, one request": ["-m", "openjev", "decide", str(REQUEST)],
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    return {name: f"{seconds(run, [sys.executable, *words]):.2f} s" for name, words in programs.items()}


def one_request(model: Any) -> Timings:
    draw, pipeline = generated(15, SHORT), openjev.DecisionPipeline(model)
    ways: dict[str, Callable[[dict[str, Any]], Any]] = {
        "decide": lambda request: model.decide(**request),
        "systemone": model.systemone,
        "pipeline": pipeline,
    }
    rounds = [[seconds(way, *draw()) for way in ways.values()] for _ in range(15)]
    return {name: f"{1000 * statistics.median(own):.0f} ms" for name, *own in zip(ways, *rounds, strict=True)}


def many_requests(model: Any) -> Timings:
    """200 short requests. The commands run in this process, and their time includes loading the model."""
    draw, options = generated(15, SHORT), list(SHORT["team"]["criteria"])
    rows = [draw()[0] | {"answers": {"team": options[number % 3]}} for number in range(200)]
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        ways: dict[str, Callable[[], Any]] = {
            "load": openjev.load,
            "decide_batch": lambda: model.decide_batch(rows),
            "pipeline": lambda: openjev.DecisionPipeline(model)(rows),
            "evaluate": lambda: openjev.evaluate(model, data),
            "openjev decide": lambda: command(["decide", str(data), "--output", f"{folder}/answers.jsonl"]),
            "openjev calibrate": lambda: command(["calibrate", str(data), "--output", f"{folder}/calibrated"]),
            "openjev convert": lambda: command(["convert", "--output", f"{folder}/converted"]),
        }
        return {name: f"{seconds(way):.2f} s" for name, way in ways.items()}


def growth(model: Any) -> Timings:
    def questions(count: int) -> Requests:
        asked = [question for _ in range(count // len(MULTI)) for question in MULTI.values()]
        return generated(15, {str(number): question for number, question in enumerate(asked)})()

    def options(count: int) -> Requests:
        return generated(15, {"item": Choice("Which item?", [f"item {number}" for number in range(count)])})()

    def requests(count: int) -> Requests:
        draw = generated(15, SHORT)
        return [draw()[0] for _ in range(count)]

    found = {}
    for make, usual in ((questions, 24), (options, 25), (requests, 25)):
        for count in (usual, 10 * usual):
            peak = watch_peak()
            found[f"{count} {make.__name__}"] = f"{seconds(model.decide_batch, make(count)):.2f} s, {peak():.0f} MiB"
    return found


def asking_again(model: Any) -> Timings:
    found = {}
    for tokens in (500, 4000):
        [request] = generated(tokens, SHORT)()
        first = seconds(model.decide, request["state"], {"anger": MULTI["anger"]})
        found[f"{tokens} tokens"] = f"{first:.2f} s, then {seconds(model.decide, request['state'], SHORT):.2f} s"
    return found


PARTS = {part.__name__: part for part in (starting, one_request, many_requests, growth, asking_again)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    model = openjev.load()
    model.decide_batch(generated(15, SHORT)())
    for part in arguments.parts:
        print(part, json.dumps(PARTS[part](model), indent=2), flush=True)


if __name__ == "__main__":
    main()
