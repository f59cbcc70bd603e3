"""Fine-tune a model on labelled rows, calibrate it, and save it with a model card."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ...data import Example
from ...data.files import open_text
from ..data_options import add_data_options, load_examples
from ..options import add_repository_options

DATA_KEYS = ("text", "label", "instructions", "questions", "split", "subset")
RECIPE_FLAGS = ("model", "subfolder", "revision", "family", "teacher", "unlabelled", "split_by", "rl")
TRAINING_FLAGS = ("num_train_epochs", "max_steps", "max_minutes", "seed", "truncate", "use_cpu")


def add_arguments(parser: ArgumentParser) -> None:
    add_data_options(parser)
    model = parser.add_argument_group("model")
    add = model.add_argument
    add("--model", help="a decision model or a plain backbone, as a folder or a Hub name (default: the shipped model)")
    add_repository_options(model)
    add("--family", help="the family to build on a plain backbone (default: branch)")

    add = parser.add_argument_group("training").add_argument
    add("--epochs", dest="num_train_epochs", type=float, metavar="N", help="default: 2, and more for a small table")
    add("--steps", dest="max_steps", type=int, metavar="N", help="the number of updates, in place of --epochs")
    add("--minutes", dest="max_minutes", type=float, metavar="N", help="end each stage's schedule within this time")
    add("--rl", nargs="?", const="reinforce", metavar="LOSS", help="add a reinforcement stage (default: reinforce)")
    add("--teacher", metavar="MODEL", help="train on this model's distributions in place of the labels")
    add("--unlabelled", action="store_true", default=None, help="the rows have no labels, only the teacher's")
    add("--split-by", metavar="COLUMN", help="hold out whole values of this column")
    add("--seed", type=int, help="of the training; the held-out rows stay the same")
    add("--truncate", action="store_true", default=None, help="cut too long a state rather than refuse it")
    add("--cpu", dest="use_cpu", action="store_true", default=None, help="leave any GPU alone")
    add("--config", metavar="FILE", help="a YAML file of settings, which flags override")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="any setting, as in training.lora_rank=8")

    add = parser.add_argument_group("output").add_argument
    add("--output", required=True, type=Path, metavar="DIR", help="the folder to write; a stopped run resumes from it")
    add("--overwrite", action="store_true", help="replace a model that is in that folder or Hub repository")
    add("--push-to-hub", nargs="?", const="", metavar="REPO", help="upload the model (default: the folder's name)")
    add("--public", action="store_true", help="make a new Hub repository public")
    add("--json", action="store_true", help="print the results as JSON")


def read_settings(arguments: Namespace) -> dict[str, Any]:
    """The config file, under the flags, under `--set`."""
    from ...training.recipe import parse_yaml

    settings = {}
    if arguments.config:
        with open_text(arguments.config) as file:
            settings = parse_yaml(file.read(), arguments.config)
    if not isinstance(settings, dict):
        raise ValueError(f"{arguments.config} must hold settings by name, as in 'rl: reinforce'")
    given = {key: value for key, value in vars(arguments).items() if value is not None}
    changes = {key: given[key] for key in DATA_KEYS + RECIPE_FLAGS if key in given}
    changes |= {f"training.{key}": given[key] for key in TRAINING_FLAGS if key in given}
    for item in arguments.set:
        key, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE, not {item!r}")
        changes[key] = parse_yaml(value, f"--set {key}")
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        place = settings.setdefault(section, {}) if section else settings
        if not isinstance(place, dict):
            raise ValueError(f"{section} must be settings by name, not {place!r}")
        place[name] = value
    for key in DATA_KEYS:  # YAML reads a column called 2024, or no, as a number or a truth value.
        value = settings.get(key)
        if key != "questions" and value is not None and not _is_text(value):
            raise ValueError(f"{key} must be text, not {value!r}; put it in quotes")
    return settings


def _is_text(value: Any) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def run(arguments: Namespace) -> None:
    from transformers.utils import logging

    from ...training import read_unlabelled
    from ...training.publishing import claim_repository, push
    from ...training.recipe import Recipe
    from ...training.run import train

    logging.set_verbosity_error()
    logging.disable_progress_bar()  # Those of loading weights. The Trainer's own stays.
    settings = read_settings(arguments)
    reading = vars(arguments) | {key: settings.pop(key, None) for key in DATA_KEYS}
    rl_split = settings.pop("rl_split", None)
    recipe = Recipe.of(settings)

    def read(split: str | None) -> Sequence[Example]:
        if not recipe.unlabelled:
            return load_examples(Namespace(**reading | {"split": split}))
        keys = ("questions", "text", "subset", "encoding")
        return read_unlabelled(arguments.data, split=split, **{key: reading[key] for key in keys})

    examples = read(reading["split"])
    rl_examples = read(rl_split) if rl_split and recipe.rl else None
    if (repository := arguments.push_to_hub) is not None:
        name = repository or arguments.output.resolve().name
        repository = claim_repository(name, not arguments.public, arguments.overwrite)

    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        results = train(
            examples,
            arguments.output,
            recipe,
            rl_examples=rl_examples,
            data_name=arguments.data,
            overwrite=arguments.overwrite,
        )
        if results:
            print(f"saved to {arguments.output}")
        if results and repository:
            push(arguments.output, repository)
            print(f"pushed to {repository}")
    if results and arguments.json:
        print(json.dumps(results, indent=2))
