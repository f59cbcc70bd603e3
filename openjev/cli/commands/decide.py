"""Answer one request, or ask the same questions of every row of a file."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...answers_openjev import CONFIDENCES
from ...bulk import Job, Shard
from ...bulk.job import NO_QUESTIONS, encode
from ...data.files import format_of, open_text, read_json, write_json
from ...data.reading import read_questions
from ...data.rows import Row
from ...data.sources import holds_one_object, read_rows
from ...questions_openjev import Noul, Question, Request, parse_questions, parse_request
from ..data_options import add_source_options
from ..display import show_answers, show_tokens
from ..options import add_model_options, load_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="?",
        metavar="DATA",
        help="a JSON request (default: from standard input), or rows: a table, JSONL, a folder or a Hub dataset",
    )
    parser.add_argument("--state", metavar="TEXT", help="one state, in place of DATA; - reads it from standard input")
    asking = parser.add_argument_group("questions", "--choice, --score and --noul may be repeated and mixed.")
    asking.add_argument("--questions", metavar="FILE", help="a JSON file of questions by id")
    for kind, noun, help_text in (("choice", "OPTION", "pick one"), ("score", "LEVEL", "levels, lowest first")):
        asking.add_argument(f"--{kind}", action="append", nargs="+", metavar=("QUESTION", noun), help=help_text)
    asking.add_argument("--noul", action="append", nargs=1, metavar="QUESTION", help="yes or no")
    answering = parser.add_argument_group("answers")
    answering.add_argument("--output", type=Path, metavar="FILE", help="CSV, TSV, xlsx, JSON, JSONL or Parquet")
    answering.add_argument("--json", action="store_true", help="print Jev's response, or a line of JSON for each row")
    answering.add_argument("--details", action="store_true", help="keep our further fields in Jev's response")
    answering.add_argument("--show-tokens", action="store_true", help="print what the model reads (of the first row)")
    answering.add_argument("--truncate", action="store_true", help="cut too long an input, and say by how much")
    answering.add_argument("--confidence", choices=CONFIDENCES, default="jev", help="the statistic (default: jev)")
    add_source_options(parser)
    add_model_options(parser)


def run(arguments: Namespace) -> None:
    _protect_inputs(arguments)
    questions = _questions(arguments)
    document = _document(arguments)
    if document is None:
        options = {name: getattr(arguments, name) for name in ("split", "subset", "encoding")}
        _decide_rows(arguments, read_rows(arguments.data, text=arguments.text or (), **options), questions)
    elif arguments.output and format_of(arguments.output) != ".json":
        _decide_rows(arguments, [Row(document, "the request")], questions)
    else:
        _decide_one(arguments, document, questions)


def _protect_inputs(arguments: Namespace) -> None:
    output = arguments.output
    for source in (Path(name) for name in (arguments.data, arguments.questions, "/dev/stdin") if name):
        if output and source.exists() and output.exists() and output.samefile(source):
            raise ValueError(f"--output would overwrite the input {source}; name another file")
        if output and source.is_dir() and output.resolve().is_relative_to(source.resolve()):
            raise ValueError(f"--output is inside the input folder {source}; name a file elsewhere")


def _questions(arguments: Namespace) -> tuple[Question, ...] | None:
    """Those of --questions, then those of the flags, whose ids are choice, choice_2, score and so on."""
    flagged = {}
    for kind in ("choice", "score", "noul"):
        for number, (instructions, *criteria) in enumerate(getattr(arguments, kind) or (), start=1):
            if kind != "noul" and len(criteria) < 2:
                raise ValueError(
                    f"--{kind} takes a question, then two or more answers: --{kind} 'How big?' small large"
                )
            question = {"type": kind, "instructions": instructions, "criteria": criteria or None}
            flagged[kind if number == 1 else f"{kind}_{number}"] = question
    questions = read_questions(arguments.questions) if arguments.questions else ()
    questions += parse_questions(flagged) if flagged else ()
    for name, count in Counter(question.id for question in questions).items():
        if count > 1:
            raise ValueError(f"--questions has the id {name!r}, which a flag needs; rename it")
    return questions or None


def _document(arguments: Namespace) -> dict[str, Any] | None:
    """The one request that was given, or None if the input is rows."""
    if arguments.state is not None:
        if arguments.data:
            raise ValueError("give DATA or --state, not both")
        if arguments.state != "-":
            return {"state": arguments.state}
        with open_text("-", arguments.encoding) as file:
            return {"state": file.read().strip()}
    if arguments.data is None and sys.stdin.isatty():
        raise ValueError("there is no input; give a file or --state, before any --choice or --score")
    source = arguments.data or "-"
    if source != "-" and (arguments.text or not holds_one_object(source, arguments.encoding)):
        return None
    document = read_json(source, arguments.encoding)
    if not isinstance(document, dict):
        raise ValueError("a request is an object with 'state' and 'questions'; for many rows, give a file")
    return document if source == "-" or {"state", "questions"} & document.keys() else None


def _decide_one(arguments: Namespace, document: dict[str, Any], questions: tuple[Question, ...] | None) -> None:
    if questions is None and "questions" not in document:
        raise ValueError(NO_QUESTIONS)
    request = _with_questions(document, questions) if questions else parse_request(document)
    model = _load(arguments, request)
    encoding = encode(model, request, arguments.truncate)
    answers = model.answer(request, encoding, model.predict([encoding])[0], arguments.confidence)
    response = model.response(answers, encoding, arguments.details)
    if arguments.output:
        write_json(arguments.output, response)
    if arguments.json:
        print(json.dumps(response, indent=2))
    elif not arguments.output:
        show_answers(request.questions, model.response(answers, encoding, details=True)["answers"])


def _with_questions(document: dict[str, Any], questions: tuple[Question, ...]) -> Request:
    """Questions from the command line take the place of the request's own."""
    rest = parse_request(document | {"questions": {"placeholder": Noul("Is the rest of the request valid?")}})
    return replace(rest, questions=questions)


def _decide_rows(arguments: Namespace, rows: Iterable[Row], questions: tuple[Question, ...] | None) -> None:
    shard = Shard.current()
    if shard.world_size > 1 and not arguments.output:
        raise ValueError("several processes need a file to share; give --output")
    options = {name: getattr(arguments, name) for name in ("output", "truncate", "confidence")}
    job = Job(rows, questions, text=arguments.text or (), **options)
    arguments.device = arguments.device or shard.device
    model = _load(arguments, job.request(job.rows[0]))
    if arguments.output:
        job.write(model, shard)
        if shard.rank == 0:
            summary = {"rows": len(job.rows), "output": str(arguments.output)}
            print(json.dumps(summary) if arguments.json else "Wrote {rows:,} rows to {output}".format(**summary))
    elif arguments.json:
        for record in job.records(job.answers(model)):
            print(json.dumps(record, default=str))
    else:
        for request, answers in zip(map(job.request, job.rows), job.answers(model), strict=True):
            show_answers(request.questions, answers, request.state)


def _load(arguments: Namespace, first: Request) -> Any:
    model = load_model(arguments)
    if arguments.show_tokens:
        show_tokens(encode(model, first, arguments.truncate).segments, model.tokenizer, stderr=arguments.json)
    return model
