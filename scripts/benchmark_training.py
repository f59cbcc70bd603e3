"""Training speed, packed against one row per branch, and peak memory at ten times the rows."""

import argparse
import gzip
import itertools
import json
import random
import resource
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback

from openjev.data import Example, read_examples
from openjev.packing_openjev import Encoding, Reading, Segment, Span
from openjev.questions_openjev import Request
from openjev.training import DecisionTrainer, DecisionTrainingArguments
from openjev.training.recipe import Recipe

SETTINGS: dict[str, Any] = {
    "lora_rank": 16,
    "disable_dropout": True,
    "truncate": True,
    "per_device_train_batch_size": 8,
}
QUIET: dict[str, Any] = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}


class RowPerBranch:
    """A layout that shares nothing: each option has its own copy of the state and the question.

    It gives the same logits, and is a lenient baseline: the rows still run without padding.
    """

    def __init__(self, layout: Any) -> None:
        self.layout, self.order_matters = layout, layout.order_matters

    def encode(self, request: Request, truncate: bool) -> Encoding:
        encoding = self.layout.encode(request, truncate)
        return Encoding([self.unshare(reading) for reading in encoding.readings], encoding.dropped)

    @staticmethod
    def unshare(reading: Reading) -> Reading:
        copies: dict[Segment, Segment] = {}

        def copy(segment: Segment) -> Segment:
            copies[segment] = replace(segment, parent=segment.parent and copy(segment.parent))
            return copies[segment]

        options = [span and Span(copy(span.segment), span.start, span.stop) for span in reading.options]
        question = reading.question and reading.question._replace(segment=copies[reading.question.segment])
        return Reading(reading.type, question, options)


def make_trainer(model: Any, examples: Sequence[Example], folder: str, **settings: Any) -> DecisionTrainer:
    trainer = DecisionTrainer(model, DecisionTrainingArguments(folder, **SETTINGS | QUIET | settings), examples)
    trainer.remove_callback(PrinterCallback)
    return trainer


def time_training(model: Any, examples: Sequence[Example], **settings: Any) -> dict[str, Any]:
    """Time an epoch of each layout, after a step to warm up. `settings` are training arguments. It trains `model`."""
    results: dict[str, Any] = {"rows": len(examples), "questions": sum(len(row.targets) for row in examples)}
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(model, examples, folder, num_train_epochs=1, **settings)
        for name, layout in (("packed", model.layout), ("row_per_branch", RowPerBranch(model.layout))):
            trainer.collator.layout = layout
            for steps in (1, -1):
                trainer.args.max_steps = steps
                start = time.perf_counter()
                trainer.train()
                if torch.cuda.is_available():
                    torch.cuda.synchronize()
                seconds = time.perf_counter() - start
            tokens = sum(layout.encode(row.request, True).token_count for row in examples)
            results[name] = {"tokens": tokens, "questions_per_second": results["questions"] / seconds}
    results["speedup"] = results["packed"]["questions_per_second"] / results["row_per_branch"]["questions_per_second"]
    return results


def lines_of(folder: Path) -> Iterator[str]:
    for path in sorted(folder.glob("*.jsonl*")):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
            yield from file


def peak_memory(model_name: str | None, path: Path, steps: int) -> float:
    """The peak resident MiB of a process that reads a file and trains on its first rows."""
    with tempfile.TemporaryDirectory() as folder:
        model = Recipe(model_name).starting_model()
        make_trainer(model, read_examples(path), folder, max_steps=steps, train_sampling_strategy="sequential").train()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of JSON Lines files of labelled requests")
    parser.add_argument("--model", help="a decision model or a backbone (default: the shipped model)")
    parser.add_argument("--rows", type=int, default=96, help="to time, drawn evenly from all rows")
    parser.add_argument("--memory-rows", type=int, default=10_000, help="the smaller of the two sizes; 0 skips them")
    parser.add_argument("--memory-steps", type=int, default=2)
    arguments = parser.parse_args()
    lines = list(lines_of(arguments.data))
    random.Random(0).shuffle(lines)

    memory = {}
    # A child's peak starts at its parent's, so each is forked from a server that holds neither rows nor a model.
    for count in filter(None, (arguments.memory_rows, 10 * arguments.memory_rows)):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("forkserver")) as pool:
            path = Path(folder, "rows.jsonl")
            path.write_text("".join(itertools.islice(itertools.cycle(lines), count)), encoding="utf-8")
            memory[count] = pool.submit(peak_memory, arguments.model, path, arguments.memory_steps).result()

    examples = read_examples([json.loads(line) for line in lines[: arguments.rows]])
    results = time_training(Recipe(arguments.model).starting_model(), examples)
    print(json.dumps(results | {"peak_mib_by_rows": memory}, indent=2))


if __name__ == "__main__":
    main()
