"""What a run keeps track of from step to step, and finds again when it resumes."""

from __future__ import annotations

import json
import os
from pathlib import Path
from time import monotonic
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import ExportableState

from .arguments import DecisionTrainingArguments
from .augmentation import Confusion, Confusions


class Progress(TrainerCallback, ExportableState):
    """The time spent and the confusions seen, the same in every process and saved with each checkpoint."""

    def __init__(self) -> None:
        self.confusions = Confusions()
        self.seen: list[Confusion] = []
        self.seconds = self.started = 0.0

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"seconds": self.seconds, "rates": self.confusions.rates}}

    def time_used(self, args: DecisionTrainingArguments) -> float:
        """The share of the time budget that is spent."""
        return min(1.0, self.seconds / (60 * args.max_minutes)) if args.max_minutes else 0.0

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step:
            saved = state.stateful_callbacks[type(self).__name__]["attributes"]
            self.seconds, self.confusions.rates = saved["seconds"], saved["rates"]
        self.started = monotonic() - self.seconds

    def on_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if args.max_minutes or args.max_options:
            reports = gather_object([(monotonic() - self.started, self.seen)])
            self.seconds, self.seen = max(seconds for seconds, _ in reports), []
            self.confusions.update(confusion for _, seen in reports for confusion in seen)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.time_used(args) == 1:
            control.should_training_stop = True
            control.should_save = args.save_strategy != "no"
            control.should_evaluate = args.eval_strategy != "no"


def last_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The newest checkpoint that was written to its end. A run killed while saving leaves a partial one."""
    steps = {}
    for path in Path(folder).glob("checkpoint-*/trainer_state.json"):
        try:
            steps[str(path.parent)] = json.loads(path.read_text())["global_step"]
        except json.JSONDecodeError:
            continue
    return max(steps, key=steps.__getitem__, default=None)
