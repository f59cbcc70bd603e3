"""Options of the commands that read data."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace, _ArgumentGroup
from collections.abc import Sequence

from ..data import Example, read_examples
from ..data.files import ENCODING


def add_source_options(parser: ArgumentParser) -> _ArgumentGroup:
    """How to read rows, labelled or not."""
    group = parser.add_argument_group("data")
    group.add_argument(
        "--text", action="append", metavar="COLUMN", help="the column to read; may be repeated (default: text or state)"
    )
    group.add_argument("--split", help="the split of a dataset or a folder, or the sheet of a workbook")
    group.add_argument("--subset", help="the configuration of a Hub dataset that has several")
    group.add_argument("--encoding", default=ENCODING, help="of the data, such as cp1252 (default: UTF-8)")
    return group


def add_data_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        help="labelled rows: a CSV, TSV, xlsx, JSON, JSONL or Parquet file, a folder, or a Hub dataset",
    )
    group = add_source_options(parser)
    group.add_argument(
        "--label", action="append", metavar="COLUMN", help="a column of labels; may be repeated (default: label)"
    )
    group.add_argument("--instructions", metavar="TEXT", help="the wording of the question that the labels answer")
    group.add_argument("--questions", metavar="FILE", help="a JSON file of questions whose ids are label columns")


def load_examples(arguments: Namespace) -> Sequence[Example]:
    names = ("text", "label", "instructions", "questions", "split", "subset", "encoding")
    return read_examples(arguments.data, **{name: getattr(arguments, name) for name in names})
