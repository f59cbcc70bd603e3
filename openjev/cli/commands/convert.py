"""Write any model that OpenJev loads as a folder for plain AutoModel, or in Laya's layout."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..options import DTYPES, add_repository_options


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "source", nargs="?", metavar="MODEL", help="a folder or a Hub name (default: the shipped model)"
    )
    source.add_argument("--model", help="the same, as the other commands take it")
    add_repository_options(parser)
    parser.add_argument("--output", required=True, type=Path, help="the folder to write")
    parser.add_argument("--to", choices=("openjev", "laya"), default="openjev", help="the format (default: openjev)")
    parser.add_argument("--dtype", choices=DTYPES, help="default: as the weights are stored")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: Namespace) -> None:
    from transformers.utils import logging

    from ...converters.convert import convert

    logging.set_verbosity_error()
    place = {"subfolder": arguments.subfolder, "revision": arguments.revision}
    model = convert(arguments.source or arguments.model, arguments.output, arguments.to, arguments.dtype, **place)
    family, output = model.config.family, str(arguments.output)
    if arguments.json:
        print(json.dumps({"output": output, "format": arguments.to, "family": family}))
    else:
        print(f"Wrote a model of the {family} family to {output}")
