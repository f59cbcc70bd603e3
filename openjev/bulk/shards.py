"""This process's place among those that `torchrun` or `accelerate launch` started."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

# The only wait is for the slowest shard, at the end. If one dies, the launcher stops the rest.
PATIENCE = timedelta(days=14)


class Shard(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @classmethod
    def current(cls) -> Shard:
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
        return cls(*(int(os.environ[name]) for name in names)) if all(name in os.environ for name in names) else cls()

    @property
    def device(self) -> str | None:
        """This process's own GPU, if there are several processes."""
        import torch

        if self.world_size > 1 and torch.cuda.is_available():
            return f"cuda:{self.local_rank % torch.cuda.device_count()}"
        return None

    @contextmanager
    def together(self) -> Iterator[None]:
        """No process leaves the block until all have finished it."""
        if self.world_size == 1:
            yield
            return
        from torch import distributed

        distributed.init_process_group("gloo", timeout=PATIENCE)
        try:
            yield
            distributed.barrier()
        finally:
            distributed.destroy_process_group()
