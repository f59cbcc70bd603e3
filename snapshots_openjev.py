"""Telling whether a model is still what it was when something was derived from it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


class Snapshot:
    """Which modules and hooks a model has, and where its tensors lie.

    It keeps flat lists of the modules' own tables, since walking the model would take longer than a small pass.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = [module for child in model.children() for module in child.modules()]
        self.plain = all(map(_is_plain, modules))
        self._tensors = [table for module in modules for table in (module._parameters, module._buffers) if table]
        self._tables: list[dict[Any, Any]] = [model._modules]
        self._tables += [table for m in modules for table in (m._modules, m._forward_hooks, m._forward_pre_hooks)]
        self._taken = self._addresses(), [table.copy() for table in self._tables]

    def holds(self) -> bool:
        return self._taken == (self._addresses(), self._tables)

    def _addresses(self) -> list[int]:
        return [tensor.data_ptr() for table in self._tensors for tensor in table.values() if tensor is not None]


def _is_plain(module: nn.Module) -> bool:
    """Adapters, offloading, sharding, quantisation and hooks all decide things in Python, which reuse would skip."""
    home = type(module).__module__
    known = home.startswith(("torch.nn.modules.", "transformers.models.", "transformers.act")) or home.endswith(
        "_openjev"
    )
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return known and not hooked and all(type(p) is nn.Parameter for p in module.parameters(recurse=False))


def fingerprint(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """Changes with the values of tensors on a CPU.

    Writes through `.data`, as when an adapter is merged, leave no version behind, so values are sampled too.
    """
    versions = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors]
    return versions, sample(tensors)


def sample(tensors: Sequence[Tensor]) -> list[bytes]:
    return [tensor.detach().take(_diagonal(tensor.shape)).view(torch.uint8).numpy().tobytes() for tensor in tensors]


@cache
def _diagonal(shape: torch.Size) -> Tensor:
    """Flat indices that meet every row and every column."""
    rows, columns = shape[:1].numel(), shape[1:].numel()
    steps = torch.arange(max(rows, columns) if rows * columns else 0, device="cpu")
    return steps % rows * columns + steps % columns
