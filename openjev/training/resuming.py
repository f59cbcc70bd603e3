"""Whether the unfinished run in a folder is this one, so that resuming it gives the model that was asked for."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..data.examples import Example
from ..data.files import read_json
from .recipe import Recipe
from .splits import Splits

WORK_FOLDER, RUN_NAME = "unfinished-run", "run.json"
SAMPLED_VALUES = 256  # of each tensor


def refuse_overwrite(output: Path) -> None:
    if output.exists() and any(path.name != WORK_FOLDER for path in output.iterdir()):
        raise FileExistsError(f"{output} is not empty; choose another --output, or pass --overwrite")


def identify(recipe: Recipe, examples: Sequence[Example], splits: Splits, model: Any) -> dict[str, Any]:
    """What a run's result depends on. The splits are part of it, as a GPU holds out more rows than a CPU."""
    digest = hashlib.sha256(json.dumps(asdict(recipe), sort_keys=True, default=str).encode())
    for example in examples:
        request = example.request
        digest.update(repr((request.state, request.questions, example.targets, example.weight)).encode())
    for part in splits:
        digest.update(repr(part.indices.tolist()).encode())
    # Sums and not a hash, since merging low-rank factors rounds differently on another machine.
    weights = [tensor.detach().flatten()[:SAMPLED_VALUES].sum().item() for tensor in model.parameters()]
    return {"digest": digest.hexdigest(), "weights": weights}


def can_resume(output: Path, identity: dict[str, Any], overwrite: bool) -> bool:
    """Whether `output` holds this run, unfinished. Another run is refused, unless it may be overwritten."""
    if not (path := output / WORK_FOLDER / RUN_NAME).exists():
        return False
    earlier, weights = read_json(path), identity["weights"]
    if earlier.get("digest") != identity["digest"]:
        fault = "with other data or settings; repeat that command on the same kind of device to resume it"
    elif len(earlier["weights"]) != len(weights) or not np.allclose(earlier["weights"], weights, atol=1e-5):
        fault = "that started from other weights; restore that model to resume it"
    else:
        return True
    if not overwrite:
        raise FileExistsError(f"{output} holds an unfinished run {fault}, or pass --overwrite to start again")
    return False
