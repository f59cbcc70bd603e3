"""Score a model on labelled rows: accuracy, calibration and selective risk, with intervals."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..data_options import load_examples
from ..options import load_model
from ..results import add_case_option, add_measuring_options, show_result


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--by", action="append", metavar="COLUMN", help="break down by a column, question or type; may be repeated"
    )
    parser.add_argument("--against", metavar="MODEL", help="another model, to compare on the same rows")
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write a page with charts and mistakes")
    add_case_option(parser)
    add_measuring_options(parser)


def run(arguments: Namespace) -> None:
    report = arguments.report
    if report and (report.suffix.lower() not in (".html", ".htm") or report.is_dir()):
        raise ValueError(f"--report writes a web page; name a file that ends in .html, not {report}")
    examples = load_examples(arguments)

    from ...evaluation import evaluate, write_report
    from ...evaluation.tables import brief_breakdowns, remarks, score_tables

    model, rival = load_model(arguments), None
    if arguments.against:
        rival = load_model(Namespace(**vars(arguments) | {"model": arguments.against, "subfolder": "", "revision": ""}))
    settings = {name: getattr(arguments, name) for name in ("by", "case", "truncate", "seed")}
    result = evaluate(model, examples, against=rival, **settings)
    show_result(result, arguments.json, [*score_tables(result), *brief_breakdowns(result)], remarks(result))
    if report:
        models = [Path(name).name or name for name in (arguments.model or "OpenJev", arguments.against) if name]
        write_report(result, report, f"{' against '.join(models)} on {Path(arguments.data).name}")
