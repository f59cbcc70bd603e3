"""Time `calibrate` and `evaluate` apart from the model, on random logits."""

import argparse
import random
import time
from types import SimpleNamespace
from typing import Any

from openjev import calibrate, evaluate
from openjev.data import Example
from openjev.packing_openjev import Encoding
from openjev.questions_openjev import Option, Question, Request


class Replay:
    """A model that looks its answers up: each state is a row number."""

    def __init__(self, logits: list[list[float]]) -> None:
        self.logits, self.config = logits, SimpleNamespace(calibration={})

    def encode(self, request: Any, truncate: bool) -> Encoding:
        return Encoding([request.state], [0])

    def predict(self, encodings: list[Any], progress: bool) -> list[list[list[float]]]:
        return [[self.logits[int(encoding.readings[0])]] for encoding in encodings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=100_000)
    parser.add_argument("--options", type=int, default=4)
    arguments = parser.parse_args()
    chance, options = random.Random(0), range(arguments.options)
    question = Question("q", "choice", "Which?", tuple(Option(str(option)) for option in options))
    examples, logits = [], []
    for row in range(arguments.questions):
        label = chance.choice(options)
        target = tuple(float(option == label) for option in options)
        examples.append(Example(Request(str(row), (question,)), (target,), (label,), columns={"source": row % 10}))
        logits.append([chance.gauss(2 * share, 1) for share in target])
    model = Replay(logits)
    for step in (calibrate, evaluate):
        start = time.perf_counter()
        step(model, examples)
        print(f"{step.__name__}: {time.perf_counter() - start:.2f} s for {arguments.questions:,} questions")


if __name__ == "__main__":
    main()
