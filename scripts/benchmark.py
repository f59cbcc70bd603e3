"""Time OpenJev beside other runtimes, from Python strings to answers, interleaved in one run.

python scripts/benchmark.py                                   # beside the zero-shot pipeline
python scripts/benchmark.py qwen laya --workloads multi bulk --data FOLDER --output figures.json
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
import transformers
from benchmarks import models, peers
from benchmarks.timing import ceilings, compare, floor_ms
from benchmarks.workloads import WORKLOADS, bulk

import openjev
from openjev import OpenJevModel
from openjev.converters.laya import export_laya
from openjev.precision_openjev import best_device, cpu_has_bfloat16


class Suite(NamedTuple):
    ours: dict[str, OpenJevModel]
    peers: dict[str, peers.Runtime]


def nli_suite(device: torch.device, dtype: torch.dtype) -> Suite:
    """The shipped model's shape, and its backbone as a plain NLI model."""
    ours = {"shipped": models.random_shipped(device, dtype)}
    ours["entailment"] = models.random_model(models.NLI, "entailment", device, dtype)
    return Suite(ours, {"zero-shot-pipeline": peers.zero_shot(ours["entailment"])})


def laya_suite(device: torch.device, dtype: torch.dtype, onnx: bool = False) -> Suite:
    """One checkpoint under both runtimes: Laya's own size on a GPU, and ModernBERT-base on a CPU."""
    sizes = {} if device.type == "cpu" else models.MODERNBERT_LARGE
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "laya")
        model = models.random_model(models.MODERNBERT, "marker", device, torch.float32, **sizes)
        model.config.update({"max_branch_tokens": 512, "layout": models.LAYA_BUDGETS})
        model.tokenizer = model.layout.tokenizer
        export_laya(model, folder, torch.float16)  # as Laya's own files are
        ours = {"marker": openjev.load(folder, device=device, dtype=dtype)}
        ours["shipped"] = models.random_shipped(device, dtype)
        others = {"laya-package": peers.laya_package(folder, device)}
        return Suite(ours, others | ({"laya-onnx": peers.laya_package(folder, device, onnx)} if onnx else {}))


def qwen_suite(device: torch.device, dtype: torch.dtype) -> Suite:
    """The shape of OpenJev-4B on a GPU, and 0.5B on a CPU."""
    model = models.random_qwen(*(("0.5B", device, dtype) if device.type == "cpu" else ("4B", device, torch.bfloat16)))
    others = {"row-per-option": peers.row_per_option(model), "forked-cache": peers.forked_cache(model)}
    return Suite({"branch": model}, others)


def readout_suite(device: torch.device, dtype: torch.dtype) -> Suite:
    decide = transformers.pipeline("decision", models.CHAT, device=device, dtype=dtype)
    return Suite({"readout": openjev.load(models.CHAT, device=device, dtype=dtype)}, {"decision-pipeline": decide})


SUITES: dict[str, Callable[[torch.device, torch.dtype], Suite]] = {
    "nli": nli_suite,
    "laya": laya_suite,
    "laya-onnx": partial(laya_suite, onnx=True),  # needs laya[onnx]
    "qwen": qwen_suite,
    "readout": readout_suite,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["nli"], help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--workloads", nargs="+", default=["short", "multi", "wide"], choices=[*WORKLOADS, "bulk"])
    parser.add_argument("--skip", nargs="+", default=[], metavar="RUNTIME", help="runtimes to leave out")
    parser.add_argument("--data", type=Path, help="a folder of .jsonl.gz requests, for the bulk workload")
    parser.add_argument("--bulk-size", type=int, default=2000)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="of ours; default: the best here")
    parser.add_argument("--repeats", type=int, default=3, help="the fewest for each workload")
    parser.add_argument("--seconds", type=float, default=10, help="repeat each workload for about this long")
    parser.add_argument("--output", type=Path, help="a JSON Lines file to append the figures to")
    arguments = parser.parse_args(argv)
    if "bulk" in arguments.workloads and not arguments.data:
        parser.error("the bulk workload needs --data")
    workloads = WORKLOADS | ({"bulk": bulk(arguments.data, arguments.bulk_size)} if arguments.data else {})

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = best_device()
    dtype = torch.float16 if device.type != "cpu" else torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    dtype = getattr(torch, arguments.dtype) if arguments.dtype else dtype
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    rate, bandwidth = ceilings(device, dtype)
    print(f"{hardware}, {dtype}: {rate / 1e9:,.0f} GFLOP/s, {bandwidth / 1e9:,.0f} GB/s", flush=True)

    for name in arguments.suites:
        suite = SUITES[name](device, dtype)
        ours: dict[str, peers.Runtime] = {
            key: partial(model.decide_batch, truncate=True, progress=False) for key, model in suite.ours.items()
        }
        runtimes = {key: run for key, run in {**ours, **suite.peers}.items() if key not in arguments.skip}
        for workload in arguments.workloads:
            figures, timed = compare(runtimes, workloads[workload], arguments.repeats, arguments.seconds)
            for key in figures.keys() & ours:
                figures[key]["floor_ms"] = median(floor_ms(suite.ours[key], requests) for requests in timed)
            show(f"{name}, {workload}", figures)
            if arguments.output:
                setting = {"hardware": f"{hardware}, {dtype}", "suite": name, "workload": workload}
                with arguments.output.open("a") as file:
                    print(json.dumps(setting | figures), file=file)


def show(title: str, figures: dict[str, dict[str, float]]) -> None:
    print(title)
    for name, own in figures.items():
        line = f"  {name:20} median {own['median_ms']:10.2f} ms  p95 {own['p95_ms']:10.2f}  n={own['repeats']:<3}"
        line += f"  peak {own['peak_mib']:6.0f} MiB"
        if "floor_ms" in own:
            others = {peer: theirs for peer, theirs in figures.items() if "floor_ms" not in theirs}
            line += f"  floor {own['floor_ms']:.2f}"
            line += "".join(f"  {t['median_ms'] / own['median_ms']:.2f}x {peer}" for peer, t in others.items())
        print(line, flush=True)


if __name__ == "__main__":
    main()
