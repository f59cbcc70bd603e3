"""One stage of a run, which resumes if it was stopped and leaves its weights for the next."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file
from transformers import set_seed

from ..checkpoints_openjev import read_weights, refuse_mismatch
from ..data.examples import Example
from ..data.files import atomic_write, read_json, write_json
from ..evaluation import compute_metrics
from .arguments import DecisionTrainingArguments
from .callback import ReinforceCallback
from .parameters import make_trainable
from .progress import last_checkpoint
from .recipe import Recipe
from .trainer import DecisionTrainer

TRAINED_NAME, STAGE_NAME = "trained.safetensors", "stage.json"


class Stage(NamedTuple):
    name: str
    rows: Sequence[Example]
    args: DecisionTrainingArguments
    callback: ReinforceCallback | None = None

    @property
    def record(self) -> dict[str, Any] | None:
        """What the stage did, once it has finished."""
        path = Path(self.args.output_dir, STAGE_NAME)
        return read_json(path) if path.exists() else None


def model_after(recipe: Recipe, args: DecisionTrainingArguments, done: Sequence[Stage]) -> Any:
    """Each stage starts from plain weights, free of the last one's shards, wrappers and optimiser."""
    model = recipe.starting_model()
    set_seed(args.seed)
    model = make_trainable(model, args)
    if done:
        path = Path(done[-1].args.output_dir, TRAINED_NAME)
        refuse_mismatch(path, {"unexpected_keys": model.load_state_dict(read_weights(path), strict=False)[1]})
    return model


def run_stage(model: Any, stage: Stage, selection: Sequence[Example] = ()) -> None:
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    callbacks = [stage.callback] if stage.callback else []
    trainer = DecisionTrainer(
        model, stage.args, stage.rows, selection or None, callbacks=callbacks, compute_metrics=compute_metrics
    )
    trainer.train(last_checkpoint(stage.args.output_dir))
    weights = trainer.accelerator.get_state_dict(trainer.model)
    if trainer.args.should_save:
        if not all(weights[name].isfinite().all() for name in trained):
            raise FloatingPointError("training diverged; lower training.learning_rate, or use bf16 in place of fp16")
        with atomic_write(Path(stage.args.output_dir, TRAINED_NAME)) as path:
            save_file({name: weights[name].cpu().contiguous() for name in trained}, path)
        steps, batch = trainer.state.global_step, trainer.get_total_train_batch_size(stage.args)
        record = {
            "name": stage.name,
            "loss": repr(trainer.objective),
            "rows": min(len(trainer.train_dataset), steps * batch),  # A time limit may leave some unseen.
            "steps": steps,
            "batch": batch,
            "learning_rate": stage.args.learning_rate,
        }
        write_json(Path(stage.args.output_dir, STAGE_NAME), record)
    trainer.accelerator.wait_for_everyone()
