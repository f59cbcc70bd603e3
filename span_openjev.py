"""The span family (bert4jev, open-jev): one row for a request, and a head on the mean of each text's tokens."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .configuration_openjev import OpenJevConfig
from .heads_openjev import Head
from .inputs_openjev import Reads
from .layouts_openjev import Layout, Reader, described
from .packing_openjev import Encoding, Reading, Segment, Span
from .questions_openjev import Question, Request, RequestError, render
from .tokenization_openjev import OpenJevTokenizer


class SpanLayout(Layout):
    """`[CLS] [STATE] state`, then `[Q] instructions [OPT] option [OPT] option ...` for each question, then `[SEP]`.

    Args:
        markers: The spellings of those three markers. By default the tokenizer's `[SEP]`, `[SEP]` and `[MASK]` serve,
            so that a new backbone needs no new embeddings.
        descriptions: Whether options are shown with their descriptions. The releases were trained on names alone.
        max_state_tokens: A limit on the state, beside that on the row.
        read_markers: Whether the head reads each text's marker in place of its tokens.
    """

    order_matters = questions_meet = True

    def __init__(
        self,
        config: OpenJevConfig,
        tokenizer: OpenJevTokenizer,
        markers: Sequence[str] | None = None,
        descriptions: bool = True,
        max_state_tokens: int | None = None,
        read_markers: bool = False,
    ) -> None:
        super().__init__(config, tokenizer)
        self.cls, self.sep, mask = tokenizer.delimiters()
        ids: list[int] = [self.sep, self.sep, mask]
        if markers:
            ids = [tokenizer.backend_tokenizer.token_to_id(marker) for marker in markers]
        if None in ids:
            raise ValueError(f"the tokenizer lacks one of the markers {markers}; use the checkpoint's own tokenizer")
        self.state_marker, self.question_marker, self.option_marker = ids
        self.descriptions = descriptions
        self.max_state_tokens = max_state_tokens
        self.read_markers = read_markers

    def arrange(self, request: Request, read: Reader) -> Encoding:
        state = read.state(render(request.state))
        asked = [
            [read(text, question) for text in (render(question.instructions), *self.option_texts(question))]
            for question in request.questions
        ]
        need = 3 + sum(1 + len(ids) for texts in asked for ids in texts)
        state, dropped = read.fit_row(state, request, need, self.max_state_tokens)

        ids = [self.cls, self.state_marker, *state]
        row = Segment(ids)

        def append(marker: int, text: list[int]) -> Span:
            start = len(ids)
            ids.extend([marker, *text])
            return row.span(start, start + 1) if self.read_markers else row.span(start + 1)

        readings = []
        for question, (prompt, *options) in zip(request.questions, asked, strict=True):
            prompt_span = append(self.question_marker, prompt)
            option_spans = [append(self.option_marker, option) for option in options]
            readings.append(Reading(question.type, prompt_span, option_spans))
        ids.append(self.sep)
        return Encoding(readings, [dropped] * len(readings))

    def option_texts(self, question: Question) -> list[str]:
        names = ["no", "yes"] if question.type == "noul" else [render(option.name) for option in question.options]
        if not self.descriptions:
            if question.type == "noul" and not question.instructions:
                message = f"question {question.id!r}: this model reads no criteria of a noul; give it instructions"
                raise RequestError(message, ("questions", question.id))
            return names
        return [described(name, option.description) for name, option in zip(names, question.options, strict=True)]


class SpanHead(Head):
    """Two linear layers on a question's vector, an option's and their product, or on the option's alone."""

    def __init__(self, config: OpenJevConfig, options_only: bool = False) -> None:
        super().__init__()
        width = config.hidden_size
        self.options_only = options_only
        self.scorer = nn.Sequential(
            nn.Linear(width if options_only else 3 * width, width), nn.GELU(), nn.Linear(width, 1)
        )

    def forward(self, hidden: Tensor, reads: Reads, backbone: PreTrainedModel) -> Tensor:
        options = reads.options.mean(hidden)
        if self.options_only:
            return self.scorer(options)[:, 0]
        questions = reads.questions.mean(hidden)[reads.owners]
        return self.scorer(torch.cat([questions, options, questions * options], dim=1))[:, 0]
