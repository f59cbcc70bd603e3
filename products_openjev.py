"""Faster float32 linear layers for small passes on an x86 CPU.

Torch's own product lays the weights out anew on every call, which takes as long as multiplying 40 tokens by them.
Here they are laid out, or packed, once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from threading import Thread
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .snapshots_openjev import fingerprint

Product = Callable[[Tensor, Tensor | None], Tensor]

LEAST_WEIGHTS, MOST_TOKENS, MOST_ONEDNN_TOKENS = 2**18, 512, 192  # Small layers and large passes gain nothing.
MOST_PACKED_WEIGHTS = 2**29  # A packed layer is a second copy, which a larger model does without.
PACKING_THREADS = 4

_prepared: WeakSet[nn.Module] = WeakSet()
_small_pass = ContextVar("small_pass", default=False)
_products: WeakKeyDictionary[nn.Module, tuple[Any, Product]] = WeakKeyDictionary()  # Beside the model: never saved.


class PackedLinear(nn.Linear):
    """The stock layer, except inside `fast_products`."""

    may_copy = False

    def forward(self, input: Tensor) -> Tensor:
        wanted = not torch.compiler.is_compiling() and _small_pass.get()
        if wanted and _suits(self) and input.dtype == torch.float32 and input.numel():
            return self.product()(input, self.bias)
        return super().forward(input)

    def product(self) -> Product:
        weight = self.weight
        if not self.may_copy:
            return partial(_onednn, weight, weight)
        stamp, kept = fingerprint([weight]), _products.get(self)
        if kept is None or kept[0] != stamp:
            _products[self] = kept = stamp, _pack(weight.detach())
        return kept[1]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.weight.device, self.weight.dtype
        super()._apply(fn, recurse)
        if before != (self.weight.device, self.weight.dtype):
            _products.pop(self, None)
        return self


def _suits(layer: nn.Linear) -> bool:
    weight = layer.weight
    return type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()


def _pack(weight: Tensor) -> Product:
    """Weights that were stored in 16 bits are packed in 16, which halves what a pass reads. Sums stay in float32."""
    fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    if fbgemm and hasattr(torch.ops.quantized, "linear_prepack_fp16") and _fits_float16(weight):
        return partial(_fbgemm, torch.ops.quantized.linear_prepack_fp16(weight, None))
    return partial(_onednn, weight, torch.ops.mkldnn._reorder_linear_weight(weight, 64))


def _fits_float16(weight: Tensor) -> bool:
    """Whether no value would move by more than float32 rounds the largest. Tiny bfloat16 values move, but less."""
    allowed = torch.finfo(torch.float32).eps * max(map(abs, weight.aminmax()))
    return all((rows - rows.half()).abs_().max() <= allowed for rows in weight.split(256))


def _fbgemm(packed: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    output = torch.ops.quantized.linear_dynamic_fp16.default(x, packed)
    return output if bias is None else output.add_(bias)


def _onednn(weight: Tensor, packed: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    if x.numel() > MOST_ONEDNN_TOKENS * x.shape[-1]:
        return nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


@contextmanager
def fast_products(model: PreTrainedModel, tokens: int) -> Iterator[None]:
    """The context for passes of up to `tokens` on a CPU, without gradients."""
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    usable = x86 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    wanted = usable and model.dtype == torch.float32 and tokens <= MOST_TOKENS
    if wanted and model not in _prepared:
        _prepare(model)
    earlier = _small_pass.set(bool(wanted))
    try:
        yield
    finally:
        _small_pass.reset(earlier)


def _prepare(model: PreTrainedModel) -> None:
    layers: list[Any] = [module for module in model.modules() if type(module) in (nn.Linear, PackedLinear)]
    uncalled = model.get_output_embeddings()  # Heads read only a few of its rows.
    layers = [layer for layer in layers if layer.weight.numel() >= LEAST_WEIGHTS and layer is not uncalled]
    may_copy = sum(layer.weight.numel() for layer in layers) <= MOST_PACKED_WEIGHTS
    for layer in layers:
        layer.__class__, layer.may_copy = PackedLinear, may_copy

    def pack(share: list[PackedLinear]) -> None:
        for layer in filter(_suits, share):
            layer.product()

    # Packing uses one core. An executor would refuse the work once the main thread has ended.
    count = min(torch.get_num_threads(), PACKING_THREADS)
    threads = [Thread(target=pack, args=[layers[first::count]]) for first in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    _prepared.add(model)
