"""What `openjev train` does: hold rows out, train in stages, calibrate, test, and write the model with its card."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState

from .. import __version__
from ..calibration_openjev import without_fits
from ..checkpoints_openjev import staged
from ..data.examples import Example
from ..data.files import read_json, write_json
from ..evaluation import calibrate, evaluate
from ..evaluation.overlap import record_training
from ..evaluation.tables import HEADLINE
from ..loading import load
from .callback import ReinforceCallback
from .card import describe_targets, describe_update, model_card
from .collator import DecisionCollator
from .parameters import save_standalone
from .recipe import Recipe
from .resuming import RUN_NAME, WORK_FOLDER, can_resume, identify, refuse_overwrite
from .rows import Subset, joined
from .splits import Splits, split_examples
from .stages import Stage, model_after, run_stage
from .teaching import teach

# Held-out rows are scored on all their options, which for a long list would outlast the training.
HELD_OUT_ROWS, HELD_OUT_OPTIONS_ON_CPU = 2000, 12_000


def train(
    examples: Sequence[Example],
    output: Path,
    recipe: Recipe,
    *,
    rl_examples: Sequence[Example] | None = None,
    data_name: str = "",
    overwrite: bool = False,
    report: Callable[[str], None] = print,
) -> dict[str, Any] | None:
    """Run a recipe, or resume it if `output` holds an unfinished run of it. The main process returns the results."""
    work = output / WORK_FOLDER
    device = recipe.arguments(str(work), len(examples), "float16").device  # This also joins the other processes.
    processes = PartialState()
    report = report if processes.is_main_process else lambda text: None
    if not overwrite:
        refuse_overwrite(output)

    model, commit = recipe.starting_model(), recipe.commit()
    everything, truncate = joined(examples, rl_examples or ()), recipe.training.get("truncate", False)
    collator = DecisionCollator(model, truncate)
    for example in everything:
        collator.read(example)  # A row that does not fit is refused now, not an hour in.
    splits, stages = _plan(examples, rl_examples, recipe, work, model.config.gpu_dtype, device)
    identity = identify(recipe, everything, splits, model)
    resuming = can_resume(output, identity, overwrite)
    report(", ".join(f"{name} {len(rows):,}" for name, rows in splits._asdict().items() if rows) + " rows")

    def scores(model: Any) -> dict[str, Any]:
        found = evaluate(model.to(device), splits.test, truncate=truncate) if splits.test else {}
        return {name: found[name] for name in HEADLINE if name in found}

    processes.wait_for_everyone()
    if processes.is_main_process and not resuming:
        shutil.rmtree(work, ignore_errors=True)
        write_json(work / RUN_NAME, identity | {"before": scores(model)})
    processes.wait_for_everyone()
    before = read_json(work / RUN_NAME)["before"]
    if resuming:
        report(f"resuming the run in {work}")
    report(_accuracy("before", before))

    del model
    for index, stage in enumerate(stages):
        if stage.record is None:
            report(f"{stage.name} stage: {len(stage.rows):,} rows")
            run_stage(model_after(recipe, stages[0].args, stages[:index]), stage, splits.selection)
    processes.destroy_process_group()
    if not processes.is_main_process:
        return None

    model = model_after(recipe, stages[0].args, stages).to(device).eval()
    model.config.calibration = without_fits(model.config.calibration)
    if splits.calibration:
        report("calibrating")
        calibrate(model, splits.calibration, truncate=truncate)
    after = scores(model)
    report(_accuracy("after", after))
    for data in filter(None, (examples, rl_examples)):
        record_training(model, data, held_out=joined(splits.calibration, splits.test))
    results = {
        "start": {"name": _public_name(recipe.model) or f"shipped with OpenJev {__version__}", "revision": commit},
        "backbone": _public_backbone(model),
        "family": model.config.family,
        "updated": describe_update(model, stages[0].args),
        "data": _public_name(data_name),
        "targets": describe_targets(examples, _public_name(recipe.teacher), recipe.unlabelled),
        "rows": {name: len(rows) for name, rows in splits._asdict().items()},
        "split_by": recipe.split_by,
        "seed": stages[0].args.seed,
        "split_seed": recipe.split_seed,
        "stages": [stage.record for stage in stages],
        "before": before,
        "after": after,
    }
    _save(model, results, output, recipe.save_dtype)
    shutil.rmtree(work)
    return results


def _save(model: Any, results: dict[str, Any], output: Path, dtype: str | None) -> None:
    with staged(output) as folder:
        save_standalone(model.cpu(), folder, dtype)
        (folder / "README.md").write_text(model_card(results), encoding="utf-8")
        write_json(folder / "training.json", results)
    (output / "adapter_config.json").unlink(missing_ok=True)  # An earlier adapter would be loaded in its place.


def _plan(
    examples: Sequence[Example],
    rl_examples: Sequence[Example] | None,
    recipe: Recipe,
    work: Path,
    gpu_dtype: str,
    device: torch.device,
) -> tuple[Splits, list[Stage]]:
    """Hold rows out of both stages' data together, and deal the rest to the stages."""
    everything = joined(examples, rl_examples or ())

    def taught(rows: Sequence[Example]) -> Sequence[Example]:
        return teach(rows, load(recipe.teacher, device=device), recipe.training.get("truncate", False))

    if recipe.unlabelled:  # The held-out rows then measure agreement with the teacher.
        everything = taught(everything)
    sample = everything[:: max(1, len(everything) // 1000)]
    width = sum(len(target) for example in sample for target in example.targets) / len(sample)
    affordable = max(1, int(HELD_OUT_OPTIONS_ON_CPU / width)) if device.type == "cpu" else HELD_OUT_ROWS
    splits = split_examples(
        everything,
        selection=recipe.selection_share,
        calibration=recipe.calibration_share,
        test=recipe.test_share,
        by=recipe.split_by,
        max_rows=recipe.max_held_out or min(affordable, HELD_OUT_ROWS),
        seed=recipe.split_seed,
    )
    rows = taught(splits.train) if recipe.teacher and not recipe.unlabelled else splits.train

    if rl_examples is not None:
        late = splits.train.indices >= len(examples)
    else:
        late = np.random.default_rng(recipe.split_seed).permutation(len(rows)) < recipe.rl_share * len(rows)
        late &= bool(recipe.rl)
    first, second = Subset(rows, np.flatnonzero(~late)), Subset(rows, np.flatnonzero(late))
    stages = []
    if first:
        stages.append(Stage("supervised", first, recipe.arguments(str(work / "supervised"), len(first), gpu_dtype)))
    if second and recipe.rl:
        wanted = np.flatnonzero(np.isin(splits.train.indices[~late], recipe.must_replay)).tolist()
        callback = ReinforceCallback(
            recipe.rl, replay=first or None, replay_share=recipe.replay_share, must_include=wanted
        )
        args = recipe.arguments(str(work / "reinforcement"), len(second), gpu_dtype, rl=True)
        stages.append(Stage("reinforcement", second, args, callback))
    return splits, stages


def _accuracy(moment: str, scores: dict[str, Any]) -> str:
    found = f"{scores['accuracy']:.3f}" if scores.get("accuracy") is not None else "not measured"
    return f"held-out accuracy {moment} training: {found}"


def _public_name(name: str | None) -> str | None:
    """A card may be published, so it gives a file's name without its folders."""
    return Path(name).resolve().name if name and Path(name).exists() else name


def _public_backbone(model: Any) -> dict[str, Any] | None:
    source = model.config.base_checkpoint
    return source and source | {"name": _public_name(source["name"])}
