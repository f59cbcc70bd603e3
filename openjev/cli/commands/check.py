"""Check that a model reads the question: that answers move when they should, and only then."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from ..data_options import load_examples
from ..options import load_model
from ..results import add_measuring_options, show_result


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--limit", type=int, default=100, metavar="ROWS", help="how many to draw (default: 100)")
    parser.add_argument("--pairs", metavar="COLUMN", help="rows that agree in it are your paraphrases or contrasts")
    add_measuring_options(parser)


def run(arguments: Namespace) -> None:
    examples = load_examples(arguments)

    from ...evaluation import check
    from ...evaluation.tables import check_remarks, check_table

    settings = {name: getattr(arguments, name) for name in ("limit", "pairs", "truncate", "seed")}
    result = check(load_model(arguments), examples, **settings)
    show_result(result, arguments.json, [check_table(result)], check_remarks(result))
