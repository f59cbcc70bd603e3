"""Faster float32 matrix products for small passes on an x86 CPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

# oneDNN builds a kernel for each new shape, which small weights do not repay, and on large passes it is no faster.
LEAST_WEIGHTS, MOST_TOKENS = 2**18, 96


class OneDnnLinear(TorchFunctionMode):
    """Torch gives float32 products to MKL, which copies the weights on every call. oneDNN reads them where they lie."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and len(args) == 3 and _suits(args[0], args[1]):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **kwargs or {})


def _suits(x: Tensor, weight: Tensor) -> bool:
    plain = type(weight) is torch.nn.Parameter and weight.is_cpu and weight.is_contiguous()
    sized = weight.numel() >= LEAST_WEIGHTS and x.numel() > 0
    return plain and sized and x.dtype == weight.dtype == torch.float32


def fast_products(dtype: torch.dtype, tokens: int) -> AbstractContextManager[Any]:
    """The context for a pass on a CPU that needs no gradients."""
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    usable = x86 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return OneDnnLinear() if usable and dtype == torch.float32 and tokens <= MOST_TOKENS else nullcontext()
