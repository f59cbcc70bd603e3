"""What the commands that measure a model share: their options, and how their results are printed."""

from __future__ import annotations

import json
from argparse import ArgumentParser
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .data_options import add_data_options
from .options import add_model_options

if TYPE_CHECKING:
    from ..evaluation.tables import Table


def add_measuring_options(parser: ArgumentParser) -> None:
    parser.add_argument("--truncate", action="store_true", help="cut too long an input rather than refuse it")
    parser.add_argument("--seed", type=int, default=0, help="of every random draw (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON")
    add_data_options(parser)
    add_model_options(parser)


def add_case_option(parser: ArgumentParser) -> None:
    parser.add_argument("--case", metavar="COLUMN", help="rows that agree in it are not independent, as a customer's")


def show_result(result: Mapping[str, Any], as_json: bool, tables: Iterable[Table], remarks: Iterable[str]) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
        return
    from rich import box, console, table

    from .display import plain

    terminal = console.Console()
    for title, header, rows, text_columns in tables:
        grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(header):
            grid.add_column(plain(name), justify="left" if index < text_columns else "right", overflow="fold")
        for row in rows:
            grid.add_row(*map(plain, row))
        terminal.print(plain(title, "bold"), grid, "")
    for remark in remarks:
        terminal.print(plain(remark), soft_wrap=True)
