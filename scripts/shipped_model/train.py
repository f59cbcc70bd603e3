"""Train the shipped model from a data folder. Run it again to resume."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from openjev import OpenJevModel
from openjev.data import Example, read_examples
from openjev.data.files import read_json, write_json
from openjev.evaluation import calibrate, evaluate
from openjev.training import DecisionTrainingArguments, ReinforceCallback
from openjev.training.parameters import save_standalone
from openjev.training.recipe import SMALL_HEAD, TRAINING, Recipe, parse_yaml
from openjev.training.stages import Stage, model_after, run_stage

from .generators import Row
from .generators.asking import Draw
from .mixture import Sources, balanced, harder, kept_apart, mixture, read_sources, shortened, with_stray_words

BACKBONE, REVISION = "cross-encoder/nli-deberta-v3-base", "6c749ce3425cd33b46d187e45b92bbf96ee12ec7"
MAX_BRANCH_TOKENS, STATE_WINDOW = 4096 + 512, 512
# DeBERTa's buckets of distance end at 512 tokens, and it misses nearly all that lies further. This spreads them out.
FURTHEST_DISTANCE = 65_536
# Rows in each round of cross-entropy. Every round takes new rows, and lowers its learning rate to zero.
ROUNDS = (640, 21_456, 18_432, 640)
ADDITIONS = {"round-3": harder, "round-4": with_stray_words}  # to the mixture, from that round on
RATE_SHARES = {"round-4": 0.2}  # A short round at the full rate would undo what a long one settled.
BATCH_ROWS = 16  # over all processes
SETTINGS = TRAINING | {
    "learning_rate": 5e-4,
    "warmup_steps": 0.02,
    "frozen_layers": 3,
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "disable_tqdm": True,
}
LAST_STAGE_ROWS, LAST_STAGE_RATE_SHARE = 384, 0.1
# The rule: of these two, ship the one with the lower log loss on the selection rows.
LAST_STAGES = {"reinforcement": "reinforce", "control": "log"}
SELECTION_ROWS, CALIBRATION_ROWS = 12, 30  # of each source


class ShippedRecipe(Recipe):
    def starting_model(self) -> OpenJevModel:
        torch.manual_seed(0)
        settings = {
            "head": SMALL_HEAD,
            "layout": {"state_window": STATE_WINDOW},
            "max_branch_tokens": MAX_BRANCH_TOKENS,
        }
        model = OpenJevModel.from_backbone(str(self.model), "branch", revision=self.revision, **settings)
        for holder in (model.backbone.config, *model.backbone.modules()):
            if hasattr(holder, "max_relative_positions"):
                holder.max_relative_positions = FURTHEST_DISTANCE
        return model


def plan(
    sources: Sources, work: Path, rounds: Sequence[int], last_rows: int, settings: dict[str, Any]
) -> tuple[list[Stage], list[Stage]]:
    """The rounds of cross-entropy, and the two stages that compete to follow them."""
    processes = int(os.environ.get("WORLD_SIZE", 1))

    def arguments(name: str, rate_share: float, **changes: Any) -> DecisionTrainingArguments:
        changes |= {key: rate_share * settings[key] for key in ("learning_rate", "head_learning_rate")}
        changes["per_device_train_batch_size"] = BATCH_ROWS // processes
        return DecisionTrainingArguments(str(work / name), **settings | changes)

    stream, supervised = mixture(sources), []
    for number, size in enumerate(rounds, 1):
        name = f"round-{number}"
        stream = ADDITIONS[name](stream) if name in ADDITIONS else stream
        rows = balanced(list(islice(stream, size)), BATCH_ROWS, processes)
        supervised.append(Stage(name, read_examples(rows), arguments(name, RATE_SHARES.get(name, 1))))

    new, replay = short_examples(list(islice(stream, last_rows))), short_examples(rows[:last_rows])
    rivals = []
    for rival, objective in LAST_STAGES.items():
        own = arguments(f"{name}-{rival}", LAST_STAGE_RATE_SHARE, train_sampling_strategy="random")
        rivals.append(Stage(rival, new, own, ReinforceCallback(objective, replay=replay)))
    return supervised, rivals


def short_examples(rows: list[Row]) -> Sequence[Example]:
    draw = Draw("shortened")
    return read_examples([shortened(row, draw) for row in rows])


def merged(recipe: Recipe, stage: Stage) -> OpenJevModel:
    return model_after(recipe, stage.args, [stage]).merge_and_unload().to(stage.args.device).eval()


def scored(recipe: Recipe, stage: Stage, selection: Sequence[Example]) -> dict[str, Any]:
    """A finished stage's record, with its scores on the selection rows."""
    if not (path := Path(stage.args.output_dir, "selection.json")).exists():
        write_json(path, evaluate(merged(recipe, stage), selection))
    scores = {name: read_json(path)[name] for name in ("accuracy", "log_loss", "brier", "ece", "questions")}
    print(stage.name, scores, flush=True)
    return {**(stage.record or {}), "selection": scores}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder whose train/ has a NAME.jsonl.gz for each source")
    parser.add_argument("--work", type=Path, required=True, help="the folder for checkpoints")
    parser.add_argument("--output", type=Path, help="where to save the model; without it only the rounds are run")
    parser.add_argument("--rounds", type=int, nargs="+", default=ROUNDS, help="rows in each round")
    parser.add_argument("--last-rows", type=int, default=LAST_STAGE_ROWS, help="new rows in the last stage")
    parser.add_argument("--backbone", help="another NLI model to start from")
    parser.add_argument("--set", default="{}", help="training arguments, such as '{frozen_layers: 6}'")
    arguments = parser.parse_args(argv)

    recipe = ShippedRecipe(arguments.backbone) if arguments.backbone else ShippedRecipe(BACKBONE, revision=REVISION)
    sources, settings = read_sources(arguments.data / "train"), SETTINGS | parse_yaml(arguments.set, "--set")
    rounds, rivals = plan(sources, arguments.work, arguments.rounds, arguments.last_rows, settings)
    for index, stage in enumerate(rounds + rivals if arguments.output else rounds):
        if stage.record is None:
            run_stage(model_after(recipe, stage.args, rounds[:index]), stage)
    processes = PartialState()
    processes.destroy_process_group()
    if not processes.is_main_process:
        return

    selection = short_examples(kept_apart("selection", sources, SELECTION_ROWS))
    records = [*(stage.record for stage in rounds[:-1]), scored(recipe, rounds[-1], selection)]
    if arguments.output is None:
        return
    results = {stage.name: scored(recipe, stage, selection) for stage in rivals}
    best = min(rivals, key=lambda stage: results[stage.name]["selection"]["log_loss"])
    fitted = calibrate(merged(recipe, best), kept_apart("calibration", sources, CALIBRATION_ROWS))
    model = model_after(recipe, best.args, [best])
    model.config.calibration = fitted["calibration"]
    save_standalone(model, arguments.output, "float16")
    write_json(arguments.output / "training.json", {"stages": [*records, *results.values()], "shipped": best.name})


if __name__ == "__main__":
    main()
