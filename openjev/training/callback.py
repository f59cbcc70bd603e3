"""`ReinforceCallback`, which turns a run or its later steps into REINFORCE-A, and the rows that it replays."""

from __future__ import annotations

import heapq
import math
import random
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file
from transformers import TrainerCallback, TrainerControl, TrainerState

from ..checkpoints_openjev import staged
from ..data import Example, read_examples
from .losses import Loss
from .objectives import parse_loss
from .rows import OptionValues, Subset, joined
from .trainer import DecisionTrainer

REFERENCE_NAME = "reference.safetensors"
REPLAY_SHARE = 0.25


class ReinforceCallback(TrainerCallback):
    """Sets a `DecisionTrainer`'s objective. The model as it stands then is the reference: it scores every row once.

    Option sampling and "none of the above" stop, since the reference holds for each row's own options only.

    Args:
        objective: A `Loss` or a sum of names: "reinforce", "exact", "gaussian", "reinforce + log", or "log" for a
            control that differs in nothing else.
        start: The step at which to switch or, below 1, that share of the run. The optimiser carries on.
        replay: The rows of an earlier stage, of which a stratified share joins the training rows.
        must_include: Indices into `replay` of rows that the share must hold.
    """

    def __init__(
        self,
        objective: Loss | str = "reinforce",
        *,
        start: float = 0,
        replay: Any = None,
        replay_share: float = REPLAY_SHARE,
        must_include: Iterable[int] = (),
    ) -> None:
        if start and replay is not None:
            raise ValueError("replay changes the rows, so it needs a run of its own; leave out start")
        self.objective = parse_loss(objective)
        self.start = start
        self.replay = None if replay is None else read_examples(replay)
        self.replay_share = replay_share
        self.must_include = list(must_include)
        self.trainer: DecisionTrainer | None = None
        self.active = False

    def on_setup(self, trainer: DecisionTrainer) -> None:
        self.trainer, self.active = trainer, False
        trainer.objective, trainer.reference = trainer.loss, None
        if self.replay is not None:
            chosen = choose_replay(self.replay, self.replay_share, self.must_include, trainer.args.seed)
            trainer.train_dataset = joined(trainer.train_dataset, Subset(self.replay, chosen))

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.trainer is None:
            raise TypeError("ReinforceCallback needs a DecisionTrainer, since a stock Trainer's loss cannot be swapped")
        if self.first_step(state) >= state.max_steps:
            raise ValueError(f"start is {self.start}, and the run has only {state.max_steps} steps")
        self.switch_if_due(self.trainer, resuming=state.global_step > 0)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.trainer is not None and not self.active:
            self.switch_if_due(self.trainer, resuming=False)

    def first_step(self, state: TrainerState) -> int:
        return int(self.start) if self.start >= 1 else math.ceil(self.start * state.max_steps)

    def switch_if_due(self, trainer: DecisionTrainer, resuming: bool) -> None:
        if trainer.steps_done < self.first_step(trainer.state):
            return
        self.active = True
        trainer.objective = self.objective
        trainer.augmentation = replace(trainer.augmentation, max_options=None, none_share=0.0)
        if self.objective.needs_reference:
            trainer.reference = _read_reference(trainer) if resuming else _make_reference(trainer)


def _make_reference(trainer: DecisionTrainer) -> OptionValues:
    reference = OptionValues()
    for row in trainer.score(trainer.get_test_dataloader(trainer.train_dataset)):
        reference.append(row)
    if trainer.args.should_save and trainer.args.save_strategy != "no":
        with staged(trainer.args.output_dir) as folder:
            arrays = {"logits": np.asarray(reference.values), "starts": np.asarray(reference.starts)}
            save_file(arrays, folder / REFERENCE_NAME)
    return reference


def _read_reference(trainer: DecisionTrainer) -> OptionValues:
    path = Path(trainer.resumed_from or "").parent / REFERENCE_NAME
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; resuming this stage needs it beside the checkpoint")
    arrays = load_file(path)
    if len(arrays["starts"]) != len(trainer.train_dataset):
        raise ValueError(f"{path} was made for other rows; resume with the data that the run started with")
    return OptionValues(array("f", arrays["logits"].tobytes()), array("q", arrays["starts"].tobytes()))


def choose_replay(
    examples: Sequence[Example], share: float = REPLAY_SHARE, must_include: Iterable[int] = (), seed: int = 0
) -> list[int]:
    """The indices of a share of the rows. After `must_include`, each comes from the stratum furthest below its share.

    A stratum is a value of the column `category`, or else `source`, with either hard or soft targets.
    """
    chosen, size = set(must_include), int(share * len(examples))
    if not 0 <= share <= 1:
        raise ValueError(f"replay_share is a share from 0 to 1, not {share}")
    if len(chosen) > size or not all(0 <= index < len(examples) for index in chosen):
        raise ValueError(f"must_include takes at most {size} indices, each from 0 to {len(examples) - 1}")
    strata = defaultdict(list)
    for index, example in enumerate(examples):
        soft = any(max(target) < 1 for target in example.targets)
        strata[str(example.columns.get("category", example.columns.get("source"))), soft].append(index)

    rng, turns = random.Random(seed), []
    for members in strata.values():
        free = [index for index in members if index not in chosen]
        rng.shuffle(free)
        shortfall = share * len(members) - (len(members) - len(free))
        turns += [(taken - shortfall, rng.random(), index) for taken, index in enumerate(free)]
    return sorted([*chosen, *(index for *_, index in heapq.nsmallest(size - len(chosen), turns))])
