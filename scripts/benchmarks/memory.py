"""How much memory a piece of work takes beyond what was in use before it."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch


def watch_peak() -> Callable[[], float]:
    """Start watching. The result gives the peak rise so far in MiB: on the GPU if there is one, or else on Linux."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        return lambda: (torch.cuda.max_memory_allocated() - allocated) / 2**20
    reset = Path("/proc/self/clear_refs")
    if not reset.exists():
        return lambda: float("nan")
    ctypes.CDLL(None).malloc_trim(0)  # Or the work would reuse what earlier work freed, unseen.
    reset.write_text("5")
    before = _peak_resident()
    return lambda: _peak_resident() - before


def _peak_resident() -> float:
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024
