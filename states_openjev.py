"""A cache of recent long states, so that asking about one again runs only the new questions."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Any

import numpy as np

from .attention_openjev import Past, Tiling
from .inputs_openjev import Forest, flatten, plan_pack, unflatten
from .packing_openjev import Batch, Segment
from .snapshots_openjev import Snapshot, fingerprint

# A new state runs in a pass of its own, so that asking twice gives the same digits. From here that costs little.
LEAST_TOKENS = 256
MOST_STATES, MAX_BYTES = 8, 2**29


class StateCache:
    """One model's states on a CPU, least recently used first. `max_bytes = 0` turns it off."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.max_bytes = max_bytes
        self._lock = threading.Lock()
        self._pasts: OrderedDict[Any, Past] = OrderedDict()
        self._snapshot: Snapshot | None = None
        self._fingerprint: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StateCache, (self.max_bytes,)  # A copy of the model starts afresh.

    def __len__(self) -> int:
        return len(self._pasts)

    def recall(self, model: Any, batch: Batch) -> dict[int, Past]:
        """The encoded state of each pass that is about one long state, by the index of that pass."""
        self._trim()
        if not model.runner.resumable:
            return {}
        config = model.backbone.config
        most_per_token = 2 * config.num_hidden_layers * config.hidden_size * model.backbone.dtype.itemsize
        states = {
            index: segments[0]
            for index, segments in enumerate(batch.passes)
            if LEAST_TOKENS <= len(segments[0].ids) <= self.max_bytes / most_per_token
            and _is_lone_state(segments, batch)
        }
        if not (states and self._refresh(model)):
            return {}
        return {index: self._past(model, state) for index, state in states.items()}

    def _trim(self) -> None:
        with self._lock:
            while len(self) > MOST_STATES or sum(held.nbytes for held in self._pasts.values()) > self.max_bytes:
                self._pasts.popitem(last=False)

    def _refresh(self, model: Any) -> bool:
        """Forget the states if the model has changed, and say whether it is one whose changes can be seen."""
        with self._lock:
            if not (self._snapshot and self._snapshot.holds()):
                self._snapshot, self._fingerprint = Snapshot(model), None
            weights = fingerprint(list(model.backbone.parameters())) if self._snapshot.plain else None
            if weights is None or weights != self._fingerprint:
                self._pasts.clear()
            self._fingerprint = weights
            return self._snapshot.plain

    def _past(self, model: Any, state: Segment) -> Past:
        key = tuple(tuple(part or ()) for part in (state.ids, state.positions, state.types, state.lanes))
        with self._lock:
            past = self._pasts.get(key)
        if past is None:
            forest, past = Forest.of([state]), Past()
            pack = plan_pack(forest, np.zeros(1, int), None, model.runner.causal, Tiling.EXACT, past)
            model.runner.run(unflatten(*flatten(pack)))
        with self._lock:
            self._pasts[key] = past
            self._pasts.move_to_end(key)
        self._trim()
        return past


def _is_lone_state(segments: list[Segment], batch: Batch) -> bool:
    """Whether the first segment is the only root, and the head reads none of it."""
    if not all(segment.parent for segment in segments[1:]):
        return False
    return not any(span.segment is segments[0] for reading in batch.readings for span in reading.spans)
