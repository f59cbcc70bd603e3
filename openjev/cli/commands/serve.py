"""Answer Jev's API over HTTP, with a playground page."""

from __future__ import annotations

from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import fields

from ..options import add_model_options, load_model

LIMITS = {
    "--max-body-bytes": "of a body, also once decompressed (default: 4 MiB, or 32 for a model that reads images)",
    "--max-questions": "in a request (default: 512)",
    "--max-tokens": "that the model may run for one request (default: 262144)",
    "--max-queue": "requests waiting or running, beyond which the answer is 429 (default: 256)",
    "--token-budget": "tokens in a pass (default: 1024 on a CPU, 32768 on a GPU)",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Set the variable OPENJEV_API_KEY to make clients send that bearer key."
    server = parser.add_argument_group("server", argument_default=SUPPRESS)  # `Settings` holds the defaults.
    server.add_argument("--host", help="the address to listen on (default: 127.0.0.1); beyond loopback, it needs a key")
    server.add_argument("--port", type=int, help="default: 8000; 0 takes a free one")
    server.add_argument("--allow-anyone", action="store_true", help="answer without a key on any address or host name")
    server.add_argument("--strict", action="store_true", help="take only Jev's own request, with no extensions")
    limits = parser.add_argument_group("limits", argument_default=SUPPRESS)
    for flag, text in LIMITS.items():
        limits.add_argument(flag, type=int, metavar="N", help=text)
    add_model_options(parser)


def run(arguments: Namespace) -> None:
    try:
        from ...serving import Settings, bind, serve
    except ModuleNotFoundError as error:
        raise ValueError(error) from None

    given = vars(arguments)
    settings = Settings(**{field.name: given[field.name] for field in fields(Settings) if field.name in given})
    with bind(settings) as listener:
        serve(load_model(arguments), settings, listener)
