"""Every GPU check and timing, on random weights at the true shapes. Only configs and tokenizers are downloaded."""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import benchmark
import numpy as np
import torch
from benchmark_training import lines_of, make_trainer, time_training
from benchmarks import models
from benchmarks.workloads import bulk

from openjev import OpenJevModel
from openjev.data import Example, read_examples
from openjev.questions_openjev import parse_request

CUDA = torch.device("cuda")
ROOT = Path(__file__).resolve().parent.parent


def tests(data: Path) -> dict[str, Any]:
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "tests/test_gpu.py"], cwd=ROOT, capture_output=True, text=True
    )
    return {"passed": done.returncode == 0, "summary": done.stdout.splitlines()[-1]}


def precision(data: Path) -> dict[str, Any]:
    """How far half precision moves the probabilities, once the logits are spread as widely as a trained model's."""
    requests = bulk(data, 200)()

    def logits(model: OpenJevModel) -> list[torch.Tensor]:
        encodings = [model.encode(parse_request(request), truncate=True) for request in requests]
        return [torch.tensor(row) for rows in model.predict(encodings) for row in rows]

    found = {}
    shapes: dict[str, tuple[Callable[[], OpenJevModel], torch.dtype]] = {
        "DeBERTa-v3-base, float16": (
            lambda: models.random_shipped(CUDA, torch.float32),
            torch.float16,
        ),
        "Qwen3.5 4B, bfloat16": (lambda: models.random_qwen("4B", CUDA, torch.float32), torch.bfloat16),
    }
    for name, (build, dtype) in shapes.items():
        exact = logits(model := build())
        scale = 2 / torch.cat([row - row.mean() for row in exact]).std()
        for parameter in model.backbone.parameters():  # As in loading, the rotary frequencies keep their precision.
            parameter.data = parameter.data.to(dtype)
        pairs = list(zip(exact, logits(model), strict=True))
        moves = [float(((a * scale).softmax(0) - (b * scale).softmax(0)).abs().max()) for a, b in pairs]
        changed = sum(int(a.argmax() != b.argmax()) for a, b in pairs)
        found[name] = {"questions": len(pairs), "median": np.median(moves), "largest": max(moves), "changed": changed}
    return found


def timings(data: Path) -> list[Any]:
    runs = [
        "nli --workloads short multi wide long --skip entailment --seconds 2",
        "laya --workloads short multi wide bulk --repeats 2 --seconds 2",
        "qwen --workloads short multi --seconds 3",
        "qwen --workloads bulk --skip row-per-option forked-cache --repeats 2 --seconds 0",
    ]
    with tempfile.NamedTemporaryFile("r") as file:
        for run in runs:
            benchmark.main([*run.split(), "--data", str(data), "--output", file.name])
        return [json.loads(line) for line in file]


def training(data: Path) -> dict[str, Any]:
    lines = list(lines_of(data))
    examples: list[Example] = list(read_examples([json.loads(line) for line in random.Random(0).sample(lines, 96)]))
    with tempfile.TemporaryDirectory() as folder:
        model = models.random_shipped(CUDA, torch.float16)
        settings = {
            "fp16": True,
            "max_steps": 60,
            "learning_rate": 1e-3,
            "logging_strategy": "steps",
            "logging_steps": 10,
        }
        trainer = make_trainer(model, examples[:8], folder, **settings)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    large = models.random_qwen("4B", CUDA, torch.bfloat16)
    speed = time_training(large, examples, bf16=True, gradient_checkpointing=True, per_device_train_batch_size=32)
    return {"float16 loss, every 10 steps on 8 rows": losses, "4B with LoRA": speed}


PARTS: dict[str, Callable[[Path], Any]] = {part.__name__: part for part in (tests, precision, timings, training)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of .jsonl.gz files of labelled requests")
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    results: dict[str, Any] = {"hardware": torch.cuda.get_device_name(), "torch": torch.__version__}
    for name in arguments.parts:
        torch.manual_seed(0)
        results[name] = PARTS[name](arguments.data)
        arguments.output.write_text(json.dumps(results, indent=2) + "\n")
        if name != "timings":
            print(name, json.dumps(results[name]), flush=True)


if __name__ == "__main__":
    main()
