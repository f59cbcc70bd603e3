"""Small passes on a GPU spend their time launching kernels, so those that recur are replayed as CUDA graphs."""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .attention_openjev import GPU_DENSE_TOKENS, Tiling
from .inputs_openjev import Inputs, unflatten
from .packing_openjev import Batch, Segment
from .snapshots_openjev import Snapshot

GRAPH_TOKENS = 4096
SIGHTINGS_BEFORE_CAPTURE = 2  # A capture costs about three plain passes, so a shape first has to show that it recurs.
MAX_GRAPHS = 256
MAX_SHAPES_COUNTED = 10_000


def round_up(batch: Batch, tiling: Tiling) -> Batch | None:
    """The batch with unread filler, so that states of about one length share a graph. None if it is too large."""
    most = GRAPH_TOKENS if tiling is Tiling.FUSED else GPU_DENSE_TOKENS  # Several tiles seldom have one shape twice.
    if len(batch.passes) > 1 or (tokens := batch.numel()) > most:
        return None
    zeros = [0] * (-tokens % max(32, 2 ** tokens.bit_length() // 16))
    return replace(batch, passes=[[*batch.passes[0], Segment(zeros, positions=zeros)]]) if zeros else batch


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor


class Graphs:
    """One model's graphs. They read its weights in place, so training between calls does not outdate them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._captured: OrderedDict[Any, Captured] = OrderedDict()
        self._sightings: Counter[Any] = Counter()
        self._snapshot: Snapshot | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, ()  # A copy of the model starts afresh.

    def run(
        self, model: nn.Module, compute: Callable[[Inputs], Tensor], flat: Tensor, outline: Any, device: torch.device
    ) -> Tensor:
        """`compute` of the inputs that `flat` and `outline` describe."""
        with self._lock, torch.cuda.device(device):
            if not (self._snapshot and self._snapshot.holds()):
                self._captured.clear()
                self._snapshot = Snapshot(model)
                self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            captured = self._captured.get(outline)
            if not captured and self._snapshot.plain and self._recurs(outline):
                with torch.inference_mode(False), torch.no_grad():  # Its tensors must outlast any inference mode.
                    captured = self._capture(compute, flat.to(device), outline)
            if captured:
                self._captured.move_to_end(outline)
                captured.inputs.copy_(flat, non_blocking=True)
                captured.graph.replay()
                return captured.output.clone()
        return compute(unflatten(flat.to(device), outline))

    def _recurs(self, outline: Any) -> bool:
        if len(self._sightings) > MAX_SHAPES_COUNTED:
            self._sightings.clear()
        self._sightings[outline] += 1
        return self._sightings[outline] > SIGHTINGS_BEFORE_CAPTURE

    def _capture(self, compute: Callable[[Inputs], Tensor], flat: Tensor, outline: Any) -> Captured:
        graph, inputs = torch.cuda.CUDAGraph(), unflatten(flat, outline)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            compute(inputs)  # cuBLAS sets up each stream on first use, which a capture cannot record.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = compute(inputs)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._captured[outline] = Captured(graph, flat, output)
        del self._sightings[outline]
        if len(self._captured) > MAX_GRAPHS:
            self._captured.popitem(last=False)
        return self._captured[outline]
