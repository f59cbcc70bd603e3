"""Which device and precision a model gets when the caller names none."""

from __future__ import annotations

from typing import Any

import torch

from .configuration_openjev import OpenJevConfig


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def cpu_has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 natively, and torch is set to use its widest instructions."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


def best_dtype(config: OpenJevConfig, device: torch.device) -> torch.dtype:
    """The fastest sound precision. A CPU multiplies float16 several times slower than float32, so never gets it."""
    if device.type != "cpu":
        return getattr(torch, config.gpu_dtype)
    return torch.bfloat16 if cpu_has_bfloat16() else torch.float32


def default_dtype(config: OpenJevConfig, device_map: Any) -> torch.dtype:
    """The precision for `from_pretrained`: the best one, except that a CPU never rounds the stored weights."""
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    on_cpu = best_device().type == "cpu" or all(str(place) in ("None", "cpu", "disk") for place in places)
    if on_cpu and config.dtype != torch.bfloat16:
        return torch.float32
    return best_dtype(config, torch.device("cpu") if on_cpu else best_device())
