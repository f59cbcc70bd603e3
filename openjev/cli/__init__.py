"""The `openjev` command. Each module of `commands` is a subcommand, with `add_arguments(parser)` and `run(arguments)`.

Those modules import torch and the rest inside `run`, so that `--help` and usage errors answer at once.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

from safetensors import SafetensorError  # what a full disk raises while weights are saved

from .. import __version__
from . import commands


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="openjev", description="Run, train and serve typed decision models.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for _, name, _ in iter_modules(commands.__path__):
        module = import_module(f".{name}", commands.__name__)
        command = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (ValueError, OSError, FloatingPointError, SafetensorError) as error:
        print(f"openjev {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
