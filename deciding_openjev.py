"""The way from requests to answers, which every family and every interface shares."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from transformers.utils import logging

from .answers_openjev import JEV_FIELDS, Answer, confidence_named
from .calibration_openjev import Calibration
from .configuration_openjev import OpenJevConfig
from .layouts_openjev import Layout
from .packing_openjev import Batch, Encoding, pack
from .questions_openjev import Content, Request, naming, parse_request
from .tournament_openjev import narrow, note_eliminated

Answers: TypeAlias = dict[str, Answer] | list[Answer]
Logits: TypeAlias = list[list[float]]  # one request's, by question and option

# Tokens in a pass. A CPU gains nothing from more, so it goes up to the second figure only to keep a request whole.
CPU_TOKEN_BUDGET, CPU_WHOLE_REQUEST_TOKENS, GPU_TOKEN_BUDGET = 1024, 8192, 32768
PROGRESS_DELAY = 2.0  # seconds

logger = logging.get_logger(__name__)


class DecisionMixin:
    """`decide` and its relatives, in three steps that other tools reuse: `encode`, `predict` and `answer`."""

    if TYPE_CHECKING:
        config: OpenJevConfig
        training: bool

        @property
        def layout(self) -> Layout: ...
        def __getattr__(self, name: str) -> Any: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def decide(
        self,
        state: Content,
        questions: Mapping[str, Any] | Sequence[Any],
        *,
        images: Sequence[Any] | None = None,
        truncate: bool = False,
        confidence: str = "jev",
        token_budget: int | None = None,
    ) -> Any:
        """Answer questions about a state.

        Args:
            state: A string, or an object or array of JSON values.
            questions: Questions by id, or a list of them. Each is a dict in Jev's form, or a `Choice`, `Score` or
                `Noul`.
            images: Pictures that go with the state, for a model that reads them.
            truncate: Cut too long an input rather than refuse it. An answer's `truncated` counts the tokens cut.
            confidence: The statistic in each answer's `confidence`: "jev", "entropy" or "top".
            token_budget: About how many tokens one pass may hold, which bounds memory. Answers do not depend on it.

        Returns:
            One answer for each question: by id, or as a list if the questions were one.
        """
        confidence_named(confidence)
        request = parse_request({"state": state, "questions": questions, "images": images})
        encoding = self.encode(request, truncate)
        return self.answer(request, encoding, self.predict([encoding], token_budget)[0], confidence)

    def decide_batch(
        self,
        requests: Iterable[Mapping[str, Any]],
        *,
        truncate: bool = False,
        confidence: str = "jev",
        token_budget: int | None = None,
        progress: bool | None = None,
    ) -> list[Any]:
        """What `decide` returns for each `{"state": ..., "questions": ...}`, from passes that they share.

        All requests are checked before any is run. By default a progress bar appears on a terminal, on long work.
        """
        confidence_named(confidence)
        if isinstance(requests, Mapping | str):
            raise TypeError("decide_batch takes a list of requests; for one request, call decide")
        checked, encodings = [], []
        for row, request in enumerate(requests):
            with naming(f"row {row}"):
                checked.append(parse_request(request))
                encodings.append(self.encode(checked[-1], truncate))
        rows = zip(checked, encodings, self.predict(encodings, token_budget, progress), strict=True)
        return [self.answer(*row, confidence) for row in rows]

    def tournament(
        self,
        state: Content,
        questions: Mapping[str, Any] | Sequence[Any],
        *,
        group_size: int = 16,
        images: Sequence[Any] | None = None,
        truncate: bool = False,
        confidence: str = "jev",
        token_budget: int | None = None,
    ) -> Any:
        """`decide` for choices of any width. A wide one is asked in groups, whose winners meet in a final.

        Its `probabilities` and `confidence` then cover **only the finalists**, and `eliminated` lists the other
        options. They say how the finalists compare, and not how likely it is that the right option is among them.
        """
        confidence_named(confidence)
        if not isinstance(group_size, int) or group_size < 2:
            raise ValueError(f"group_size must be a whole number of at least 2, not {group_size!r}")
        request = parse_request({"state": state, "questions": questions, "images": images}, limits=False)
        finals, dropped = zip(
            *(narrow(self, request, question, group_size, truncate, token_budget) for question in request.questions),
            strict=True,
        )
        final = replace(request, questions=finals)
        encoding = self.encode(final, truncate)
        encoding = encoding._replace(dropped=list(map(max, encoding.dropped, dropped)))
        answers = self.answer(final, encoding, self.predict([encoding], token_budget)[0], confidence)
        for question, answer in zip(
            request.questions, answers.values() if isinstance(answers, dict) else answers, strict=True
        ):
            if question.type == "choice" and len(question.options) > group_size:
                note_eliminated(answer, question)
        return answers

    def systemone(
        self, request: Mapping[str, Any], *, details: bool = False, truncate: bool = False, confidence: str = "jev"
    ) -> dict[str, Any]:
        """Jev's request in, Jev's response out. `details=True` keeps our further fields in each answer."""
        confidence_named(confidence)
        checked = parse_request(request)
        encoding = self.encode(checked, truncate)
        answers = self.answer(checked, encoding, self.predict([encoding])[0], confidence)
        return self.response(answers, encoding, details)

    def encode(self, request: Request, truncate: bool = False) -> Encoding:
        """Tokenise a checked request, or raise `RequestError` if this model cannot take it."""
        return self.layout.encode(request, truncate)

    def predict(
        self, encodings: Sequence[Encoding], token_budget: int | None = None, progress: bool | None = None
    ) -> list[Logits]:
        """Each request's logits, before calibration."""
        on_cpu = self.device.type == "cpu"
        if token_budget is None:
            token_budget = _cpu_budget(encodings) if on_cpu else GPU_TOKEN_BUDGET
        if token_budget < 1:
            raise ValueError(f"token_budget must be at least 1, not {token_budget}")
        if on_cpu and self.backbone.dtype == torch.float16:
            logger.warning_once("float16 is very slow on a CPU: move the model to a GPU, or call model.float()")

        readings = [reading for encoding in encodings for reading in encoding.readings]
        batches = _with_progress(pack(readings, token_budget), len(readings), progress)
        with self._evaluating():  # Logits stay on the device, which then works while the next batch is planned.
            outputs = [self(batch).logits for batch in batches]
        rows = (row for output in outputs for row in output.tolist())
        return [[next(rows)[: len(reading.options)] for reading in encoding.readings] for encoding in encodings]

    def answer(self, request: Request, encoding: Encoding, logits: Logits, confidence: str = "jev") -> Answers:
        """Calibrate one request's logits and put them in Jev's fields."""
        calibration, statistic = Calibration(**self.config.calibration), confidence_named(confidence)
        answers = {}
        for question, row, dropped in zip(request.questions, logits, encoding.dropped, strict=True):
            if not math.isfinite(sum(row)):
                raise FloatingPointError(
                    f"question {question.id!r}: the model's result is not finite in {self.backbone.dtype}; "
                    "if that is float16, load it with dtype=torch.bfloat16"
                )
            answers[question.id] = calibration.answer(question, row, statistic)
            if dropped:
                answers[question.id]["truncated"] = dropped
        return answers if request.keyed else list(answers.values())

    def response(self, answers: Answers, encoding: Encoding, details: bool = False) -> dict[str, Any]:
        """Put one request's answers in Jev's envelope. A cut is always reported, since it had to be asked for."""
        by_id = answers if isinstance(answers, dict) else {str(index): item for index, item in enumerate(answers)}
        if not details:
            fields = (*JEV_FIELDS, "truncated")
            by_id = {name: {key: item[key] for key in item if key in fields} for name, item in by_id.items()}
        usage = {"input_tokens": encoding.token_count, "output_tokens": 0}
        return {"model": f"openjev-{self.config.family}", "answers": by_id, "usage": usage}

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """No gradients and no dropout, even in the middle of training."""
        training = [module for module in self.modules() if module.training] if self.training else []
        for module in training:
            module.training = False
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True


def _cpu_budget(encodings: Sequence[Encoding]) -> int:
    alone = encodings[0].token_count if len(encodings) == 1 else 0
    return min(max(CPU_TOKEN_BUDGET, alone), CPU_WHOLE_REQUEST_TOKENS)


def _with_progress(batches: Iterator[Batch], questions: int, show: bool | None) -> Iterator[Batch]:
    if (first := next(batches, None)) is None:
        return
    if len(first.readings) == questions and not show:  # Even a hidden bar is a cost beside one small pass.
        yield first
        return
    hidden, delay = (None, PROGRESS_DELAY) if show is None else (not show, 0)
    with logging.tqdm(total=questions, unit="question", disable=hidden, delay=delay, leave=False) as bar:
        for batch in chain([first], batches):
            yield batch
            bar.update(len(batch.readings))
