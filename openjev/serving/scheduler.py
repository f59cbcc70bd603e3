"""Requests take turns at the model, and those that wait at the same moment share a pass.

Nothing waits for company: a pass starts as soon as the model is free, with whatever is there.
"""

from __future__ import annotations

import copy
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from ..deciding_openjev import CPU_TOKEN_BUDGET, GPU_TOKEN_BUDGET, Logits
from ..packing_openjev import Encoding, pack
from .errors import Refusal
from .metrics import Metrics

if TYPE_CHECKING:
    from ..modeling_openjev import OpenJevModel

SMALLEST_BUDGET = 16
SIGNAL_SECONDS = 0.2  # A signal that reaches another thread is handled only once the main one wakes.
RECOVERY = 1.01  # After memory has run out, the budget grows back by this factor with every pass.


class Piece(NamedTuple):
    """The questions of one request that run in one turn."""

    encoding: Encoding
    tokens: int


@dataclass(eq=False)
class Job:
    """A request, as the pieces still to run and the logits so far. Cancelling `result` drops the rest."""

    pieces: deque[Piece]
    logits: Logits = field(default_factory=list)
    result: Future[Logits] = field(default_factory=Future)


class Scheduler:
    """Any thread may `submit`. The one that calls `run` is the only one to use the model's weights."""

    def __init__(self, model: OpenJevModel, metrics: Metrics, token_budget: int | None = None) -> None:
        self.model = model
        self.metrics = metrics
        self.full_budget = token_budget or (CPU_TOKEN_BUDGET if model.device.type == "cpu" else GPU_TOKEN_BUDGET)
        self.budget = self.full_budget
        self._waiting: deque[Job] = deque()
        self._changed = threading.Condition()
        self._closed = False

    def submit(self, encoding: Encoding) -> Future[Logits]:
        pieces: deque[Piece] = deque()
        for batch in pack(encoding.readings, self.budget):
            pieces.append(Piece(encoding._replace(readings=batch.readings), batch.numel()))
        job = Job(pieces)
        self._enqueue(job)
        return job.result

    def run(self) -> None:
        """Work until `close` has been called and nothing waits."""
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._waiting or self._closed, SIGNAL_SECONDS):
                    continue
                if not self._waiting:
                    return
            self._take_turn()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _enqueue(self, job: Job) -> None:
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()

    def _take_turn(self, largest: float = math.inf) -> None:
        """Run the next piece of as many jobs as fit a pass, longest waiting first, leaving those over `largest`."""
        jobs: list[Job] = []
        room = self.budget
        with self._changed:
            for job in list(self._waiting):
                tokens = job.pieces[0].tokens
                if job.result.cancelled():
                    self._waiting.remove(job)
                elif tokens <= largest and (tokens <= room or not jobs):
                    self._waiting.remove(job)
                    jobs.append(job)
                    room -= tokens
        if jobs:
            self._run(jobs, self.budget)

    def _run(self, jobs: Sequence[Job], budget: int) -> None:
        """Run the jobs' next pieces. After a failure run fewer at once, so that only the job at fault fails."""
        tokens = sum(job.pieces[0].tokens for job in jobs)
        model = self._pausing(jobs[0], tokens) if tokens > budget and len(jobs) == 1 else self.model
        failure: Exception
        try:
            results = model.predict([job.pieces[0].encoding for job in jobs], budget, progress=False)
        except CancelledError:
            return
        except Exception as error:
            out_of_memory = isinstance(error, MemoryError) or should_reduce_batch_size(error)
            failure = _too_big() if out_of_memory else error  # Its traceback would keep the pass's tensors alive.
        else:
            self._record(jobs, results, tokens)
            return

        if out_of_memory:
            self.metrics.out_of_memory.inc()
            clear_device_cache()
            budget = min(budget, tokens) // 2
        if len(jobs) > 1:
            self.budget = min(self.budget, max(budget, SMALLEST_BUDGET))
            for half in (jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]):
                self._run(half, self.budget)
        elif out_of_memory and budget >= SMALLEST_BUDGET:
            self._run(jobs, budget)
        else:
            with suppress(InvalidStateError):  # Its client has just gone.
                jobs[0].result.set_exception(failure)

    def _record(self, jobs: Sequence[Job], results: Sequence[Logits], tokens: int) -> None:
        self.metrics.shared.observe(len(jobs))
        self.metrics.tokens.inc(tokens)
        self.budget = min(self.full_budget, math.ceil(self.budget * RECOVERY))
        for job, logits in zip(jobs, results, strict=True):
            job.logits += logits
            job.pieces.popleft()
            if job.pieces:
                self._enqueue(job)
            else:
                with suppress(InvalidStateError):
                    job.result.set_result(job.logits)

    def _pausing(self, job: Job, tokens: int) -> OpenJevModel:
        """The model, giving others a turn between the passes of a question too wide for one.

        Such a question cannot be cut into pieces, as the head weighs all its options together.
        """

        def pause() -> None:
            self._take_turn(largest=tokens / 2)  # The halving bounds how deep these turns can nest.
            if job.result.cancelled():
                raise CancelledError

        model = copy.copy(self.model)  # It shares the weights.
        model.runner = _PausingRunner(self.model.runner, pause)  # type: ignore[assignment]
        return model


class _PausingRunner:
    """A backbone's runner that calls `pause` before every pass but the first."""

    def __init__(self, runner: Any, pause: Callable[[], None]) -> None:
        self._runner, self._pause, self._started = runner, pause, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def run(self, *args: Any) -> Any:
        if self._started:
            self._pause()
        self._started = True
        return self._runner.run(*args)


def _too_big() -> Refusal:
    return Refusal(400, "the request does not fit in this server's memory; shorten it", "max_tokens_exceeded")
