"""The settings that `DecisionTrainer` adds to those of Transformers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments

from .objectives import parse_loss


def setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class DecisionTrainingArguments(TrainingArguments):
    """`TrainingArguments`, with batch sizes counted in rows. `label_smoothing_factor` spreads over real options."""

    loss: str = setting("log", "A sum of losses by name, such as 'log + 0.5 * brier'.")
    head_learning_rate: float | None = setting(None, "The head's own rate. By default, learning_rate.")
    lora_rank: int = setting(0, "Train LoRA adapters of this rank, and the head. 0 trains the backbone itself.")
    frozen_layers: float = setting(0, "Leave the lowest layers alone: a count or, below 1, a share.")
    head_only: bool = setting(False, "Leave the whole backbone alone.")
    disable_dropout: bool = setting(False, "Turn dropout off, which is faster.")

    shuffle_options: bool | None = setting(None, "Reorder a choice's options. By default, if the model can tell.")
    max_options: int | None = setting(None, "Train on a sample of this many options from any longer choice.")
    none_of_the_above: float = setting(0.0, "The share of choices that gain that option; it is right in half.")
    truncate: bool = setting(False, "Cut too long a state rather than refuse it.")

    token_budget: int | None = setting(None, "About how many tokens a pass may hold. Gradients do not depend on it.")
    max_minutes: float | None = setting(None, "Hurry the learning-rate schedule so that training ends in this time.")
    ddp_find_unused_parameters: bool = setting(True, "On by default, since a backbone's pooler may take no part.")

    def __post_init__(self) -> None:
        parse_loss(self.loss)
        for name, least in (("lora_rank", 0), ("frozen_layers", 0), ("max_options", 2), ("token_budget", 1)):
            if (value := getattr(self, name)) is not None and value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}")
        for name in ("none_of_the_above", "label_smoothing_factor"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} is a share from 0 to 1, not {getattr(self, name)}")
        for name in ("max_minutes", "num_train_epochs"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}")
        if self.head_only and self.lora_rank:
            raise ValueError("head_only leaves nothing for LoRA to adapt; set lora_rank to 0")

        self.remove_unused_columns = False
        self.label_names = ["labels"]
        self.dataloader_pin_memory = False  # Rows hold no tensors.
        super().__post_init__()
        if self.n_gpu > 1:  # DataParallel cannot divide a packed batch. Several GPUs need a process each.
            self._n_gpu = 1

    @property
    def device(self) -> torch.device:
        """Under DDP a CPU is called "cpu:0", to which Transformers 5.17 cannot restore a checkpoint."""
        device = super().device
        return torch.device("cpu") if device.type == "cpu" else device
