"""Options that several commands share."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace, _ActionsContainer
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..modeling_openjev import OpenJevModel

DTYPES = ("float32", "bfloat16", "float16")


def add_repository_options(group: _ActionsContainer) -> None:
    group.add_argument("--subfolder", help="the model's folder within that repository")
    group.add_argument("--revision", help="a branch, tag or commit of that repository")


def add_model_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", help="a folder or a Hub name (default: the shipped model)")
    add_repository_options(group)
    group.add_argument("--device", help="such as cpu or cuda:1 (default: the best one)")
    group.add_argument("--dtype", choices=DTYPES, help="default: the best for the device")


def load_model(arguments: Namespace) -> OpenJevModel:
    from transformers.utils import logging

    from ..loading import load

    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    hub = {key: value for key in ("subfolder", "revision") if (value := getattr(arguments, key))}
    return load(arguments.model, dtype=arguments.dtype, device=arguments.device, **hub)
