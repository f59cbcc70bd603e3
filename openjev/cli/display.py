"""Answers and tokens on a terminal. Users' text is shown as text, never as markup or control codes."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from ..answers_openjev import Answer
from ..data.rows import cell_text
from ..questions_openjev import Content, Question, render

BAR_WIDTH = 24
OPTIONS_SHOWN = 10


def plain(content: Content | None, style: str = "") -> Text:
    spelled = (repr(char)[1:-1] if unicodedata.category(char) == "Cc" else char for char in render(content))
    encoding = sys.stdout.encoding or "utf-8"
    return Text("".join(spelled).encode(encoding, "backslashreplace").decode(encoding), style)


def show_answers(questions: Iterable[Question], answers: Mapping[str, Answer], state: Content | None = None) -> None:
    console = Console()
    if state is not None:
        console.print(plain(state, "italic"), no_wrap=True, overflow="ellipsis")
    for question in questions:
        answer = answers[question.id]
        console.print(Text("  ").join([plain(question.id, "bold"), plain(question.instructions)]))
        console.print(_bars(answer))
        console.print(Text("  ") + plain(_summary(answer), "bold"), end="\n\n")


def show_tokens(segments: Iterable[Any], tokenizer: Any, stderr: bool = False) -> None:
    """A segment sees itself and those that it hangs from."""
    segments = list(segments)
    root = Tree(f"{sum(len(segment.ids) for segment in segments)} tokens")
    nodes = {None: root}
    for segment in sorted(segments, key=_depth):
        tokens = " ".join(tokenizer.convert_ids_to_tokens(list(segment.ids)))
        nodes[segment] = nodes[segment.parent].add(Text(f"({len(segment.ids)}) ", "dim") + plain(tokens))
    Console(stderr=stderr).print(root, "")


def _depth(segment: Any) -> int:
    return 1 + _depth(segment.parent) if segment.parent else 0


def _bars(answer: Answer) -> Table:
    if answer["type"] == "noul":
        shares = [("true", answer["noul"]), ("false", 1 - answer["noul"])]
    elif answer["type"] == "score":
        shares = [(f"{level} {render(answer['legend'][level])}", p) for level, p in answer["probabilities"].items()]
    else:
        shares = sorted(answer["probabilities"].items(), key=lambda item: -item[1])
    if len(rest := shares[OPTIONS_SHOWN:]) > 1:
        shares = [*shares[:OPTIONS_SHOWN], (f"({len(rest)} others)", sum(share for _, share in rest))]
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(overflow="fold")
    table.add_column(justify="right", no_wrap=True)
    for name, share in shares:
        bar = ProgressBar(1, share, BAR_WIDTH, complete_style="cyan", finished_style="cyan")
        table.add_row(plain(name), f"{share:.1%}", bar)
    return table


def _summary(answer: Answer) -> str:
    """Every field that the bars do not show, including any that calibration or truncation added."""
    return ", ".join(
        f"{key}: {f'{value:.2f}' if isinstance(value, float) else cell_text(value)}"
        for key, value in answer.items()
        if key not in ("type", "legend", "probabilities")
    )
