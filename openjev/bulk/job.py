"""Rows to answer, from checking them to writing them out with their answers."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..answers_openjev import Answer
from ..data.decisions import request_of
from ..data.files import format_of
from ..data.rows import Row, check_rows, fold, state_of
from ..data.sources import JSON_FORMATS
from ..data.store import on_disk
from ..data.writing import Record, check_fits_sheet, check_format, write_records
from ..questions_openjev import Question, Request, RequestError, naming
from .columns import AnswerColumns, free_name
from .progress import Progress
from .shards import Shard

# Rows in a chunk: enough to fill the device's passes, and the most work that a kill can lose.
CPU_CHUNK_ROWS, GPU_CHUNK_ROWS = 64, 1024
NO_QUESTIONS = "there are no questions; give --questions FILE, or --choice, --score or --noul"

logger = logging.getLogger(__name__)


class Job:
    """Reads and checks every row when it is made, so that faults show before a model is loaded.

    Args:
        rows: From `read_rows`.
        questions: Asked of every row. Without them, each row must be a request.
        text: The columns that hold the state.
        output: The file that `write` fills.
        truncate, confidence: As for `decide`.
    """

    def __init__(
        self,
        rows: Iterable[Row],
        questions: tuple[Question, ...] | None = None,
        *,
        text: Sequence[str] = (),
        output: Path | None = None,
        truncate: bool = False,
        confidence: str = "jev",
    ) -> None:
        if output:
            check_format(output)
        self.rows, self.questions, self.text = on_disk(rows), questions, text
        self.output, self.truncate, self.confidence = output, truncate, confidence
        if not self.rows:
            raise ValueError("the input has no rows")
        if questions is None and not self.rows[0].has("questions"):
            raise ValueError(NO_QUESTIONS)
        self.columns: set[str] = set()
        check_rows(self.rows, self._check)

    def request(self, row: Row) -> Request:
        return Request(state_of(row, self.text), self.questions) if self.questions else request_of(row)

    def answers(self, model: Any) -> Iterator[dict[str, Answer]]:
        """Each row's answers, as they are worked out."""
        self._check_lengths(model, self.rows)
        for chunk in self._chunks(model):
            yield from self._decide(model, chunk)

    def records(self, answers: Iterable[dict[str, Answer]], flat: bool = False) -> Iterator[Record]:
        """Each row's own columns, then its answers: as one object, or if `flat`, a column for each value."""
        to_columns, name = AnswerColumns(self.columns), free_name("answers", set(map(fold, self.columns)))
        for row, answer in zip(self.rows, answers, strict=True):
            yield {**row.cells, **(to_columns(answer) if flat else {name: answer})}

    def write(self, model: Any, shard: Shard) -> None:
        """Answer this shard's chunks, less those that an earlier run finished. The first shard then writes them all."""
        from transformers.utils.logging import tqdm

        if self.output is None:
            raise ValueError("this job has no output to write")
        progress = Progress(self.output, model, (self.truncate, self.confidence))
        chunks = self._chunks(model)
        files = [progress.file_for(map(self.request, chunk)) for chunk in chunks]
        own = list(zip(chunks, files, strict=True))[shard.rank :: shard.world_size]
        pending = [(chunk, file) for chunk, file in own if not file.exists()]
        total, left = (sum(len(chunk) for chunk, _ in work) for work in (own, pending))
        if left < total:
            logger.warning("Resuming: %s of %s rows are already answered", f"{total - left:,}", f"{total:,}")

        hidden = None if shard.rank == 0 else True
        with shard.together(), tqdm(total=total, initial=total - left, unit="row", disable=hidden, leave=False) as bar:
            self._check_lengths(model, (row for chunk, _ in pending for row in chunk))
            for chunk, file in pending:
                progress.save(file, self._decide(model, chunk))
                bar.update(len(chunk))
        if shard.rank == 0:
            flat = format_of(self.output) not in JSON_FORMATS
            write_records(self.output, lambda: self.records(progress.answers(files), flat))
            progress.clear()

    def _check(self, row: Row) -> None:
        self.request(row)
        self.columns.update(row.cells)
        if self.output and format_of(self.output) == ".xlsx":
            check_fits_sheet(row.cells, len(self.rows))

    def _check_lengths(self, model: Any, rows: Iterable[Row]) -> None:
        """Tokenising twice costs little, beside learning of too long a row after hours of work."""
        if not self.truncate:
            check_rows(rows, lambda row: encode(model, self.request(row), truncate=False))

    def _chunks(self, model: Any) -> list[Sequence[Row]]:
        size = CPU_CHUNK_ROWS if model.device.type == "cpu" else GPU_CHUNK_ROWS
        return [self.rows[start : start + size] for start in range(0, len(self.rows), size)]

    def _decide(self, model: Any, rows: Sequence[Row]) -> list[dict[str, Answer]]:
        requests, encodings = [], []
        for row in rows:
            with naming(row.place):
                requests.append(self.request(row))
                encodings.append(encode(model, requests[-1], self.truncate))
        return [
            model.response(model.answer(request, encoding, logits, self.confidence), encoding, details=True)["answers"]
            for request, encoding, logits in zip(requests, encodings, model.predict(encodings), strict=True)
        ]


def encode(model: Any, request: Request, truncate: bool) -> Any:
    """`model.encode`, with its remedy for too long an input spelled as on the command line."""
    try:
        return model.encode(request, truncate)
    except RequestError as error:
        error.args = (str(error).replace("truncate=True", "--truncate"),)
        raise
