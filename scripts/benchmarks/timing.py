"""Interleaved timing, and the least time that the hardware allows."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from openjev import OpenJevModel
from openjev.questions_openjev import parse_request

from .memory import watch_peak
from .peers import Runtime
from .workloads import WORKLOADS, Requests, Workload

MAX_REPEATS = 300
PAUSE = 0.2  # seconds. A runtime's threads spin after its work, and would slow the next runtime on a CPU.
GPU_WARM_UPS, WARM_UP_REQUESTS = 4, 50  # A GPU compiles kernels at first, and captures a shape on its third sighting.


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(
    runtimes: Mapping[str, Runtime], workload: Workload, repeats: int, budget: float
) -> tuple[dict[str, dict[str, float]], list[Requests]]:
    """Give each runtime the same fresh requests in turn: `repeats` times, and more within `budget` seconds.

    Returns the figures, and the requests that were timed. Peak memory is that of the first repeat, beyond the weights.
    """
    for runtime in runtimes.values():
        runtime(WORKLOADS["short"]())
        for _ in range(GPU_WARM_UPS if torch.cuda.is_available() else 0):
            runtime(workload()[:WARM_UP_REQUESTS])
    times: dict[str, list[float]] = {name: [] for name in runtimes}
    peaks, timed = {}, []
    deadline = time.perf_counter() + budget
    for repeat in range(MAX_REPEATS):
        if repeat >= repeats and time.perf_counter() > deadline:
            break
        timed.append(requests := workload())
        for name, runtime in runtimes.items():
            time.sleep(0 if torch.cuda.is_available() else PAUSE)
            peak = None if repeat else watch_peak()
            times[name].append(1000 * seconds(runtime, requests))
            if peak:
                peaks[name] = peak()
    figures = {
        name: {
            "median_ms": float(np.median(ms)),
            "p95_ms": float(np.percentile(ms, 95)),
            "peak_mib": peaks[name],
            "repeats": len(ms),
        }
        for name, ms in times.items()
    }
    return figures, timed


@cache
def ceilings(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Measured FLOP/s of a large matrix product, and bytes/s of reading a large tensor."""
    side = 2048 if device.type == "cpu" else 8192
    matrix, block = torch.randn(side, side, device=device, dtype=dtype), torch.rand(2**27, device=device)
    product = min(seconds(torch.mm, matrix, matrix) for _ in range(6))
    return 2 * side**3 / product, block.nbytes / min(seconds(block.sum) for _ in range(6))


def floor_ms(model: OpenJevModel, requests: Requests) -> float:
    """The longer of multiplying every token by the backbone's matrices once, and reading those matrices once.

    Attention is left out, so on a long state this is lower than any runtime could reach.
    """
    tokens = sum(model.encode(parse_request(request), truncate=True).token_count for request in requests)
    layers = (module for module in model.backbone.base_model.modules() if isinstance(module, torch.nn.Linear))
    weights = sum(layer.weight.numel() for layer in layers)
    rate, bandwidth = ceilings(model.device, model.backbone.dtype)
    return 1000 * max(2 * weights * tokens / rate, weights * model.backbone.dtype.itemsize / bandwidth)
