"""The readout family: a chat model answers as it is, by the logits of the label that it would write next."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from string import ascii_uppercase
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .backbones_openjev import weight_of
from .configuration_openjev import OpenJevConfig
from .heads_openjev import Head, vocabulary_rows
from .inputs_openjev import Reads
from .layouts_openjev import USE_TOURNAMENT, Layout, Reader, described
from .packing_openjev import Encoding, Label, Reading, Segment
from .questions_openjev import Question, Request, RequestError, render
from .tokenization_openjev import OpenJevTokenizer

SEAM = 64  # How many of the state's last characters are tokenised again with each question, as they may merge with it.
_MESSAGE = "THE_USER_MESSAGE"


class Prompt(NamedTuple):
    """A question with its options in one `order`, as if tokenised with the state: its first `kept` ids, then `rest`."""

    order: list[int]
    kept: int
    rest: list[int]


def common_length(rows: list[list[int]]) -> int:
    """How many ids all the rows start with."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False)))


class ReadoutLayout(Layout):
    """chat opening > state > question, worded as by Transformers' `decision` pipeline, and read at the last token.

    Args:
        orders: Ask each choice in up to this many rotations of its options, and average the logits. With as many
            orders as options, each option takes each letter once, and a liking for any letter cancels.
        yes_no: The labels of a noul, each one token.
    """

    order_matters = True

    def __init__(
        self, config: OpenJevConfig, tokenizer: OpenJevTokenizer, orders: int = 1, yes_no: Sequence[str] = ("Yes", "No")
    ) -> None:
        super().__init__(config, tokenizer)
        if not isinstance(orders, int) or orders < 1:
            raise ValueError(f"orders must be a whole number of at least 1, not {orders!r}")
        if not tokenizer.chat_template:
            raise ValueError("the readout family needs a chat model, and this tokenizer has no chat template")
        self.orders = orders
        self.yes, self.no = yes_no

        chat = self.chat(_MESSAGE)
        self.trims = chat == self.chat(f" {_MESSAGE}")
        # The message is tokenised with the plain text on both sides of it, up to the nearest control tokens.
        start, stop = chat.index(_MESSAGE), chat.index(_MESSAGE) + len(_MESSAGE)
        encoded = tokenizer(chat, add_special_tokens=False, return_offsets_mapping=True)
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        controls = [index for index, token in enumerate(ids) if token in tokenizer.control_ids]
        before = max((index + 1 for index in controls if offsets[index][1] <= start), default=0)
        after = min((index for index in controls if offsets[index][0] >= stop), default=len(ids))
        self.opening = Segment(ids[:before]) if before else None  # One for all requests, so a pass runs it once.
        self.lead = chat[offsets[before - 1][1] if before else 0 : start]
        self.tail = chat[stop : offsets[after][0] if after < len(ids) else None]
        self.closing = ids[after:]

    def chat(self, message: str) -> str:
        turns = [{"role": "user", "content": message}]
        return self.tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, enable_thinking=False, tokenize=False
        )

    def arrange(self, request: Request, read: Reader) -> Encoding:
        text = render(request.state).lstrip() if self.trims else render(request.state)
        gap = "" if self.trims and not text else "\n\n"
        state, seam = read.state(self.lead + text), (self.lead + text)[-SEAM:]

        def ask(question: Question, order: list[int]) -> Prompt:
            wording = gap + self.wording(question, order) + self.tail
            alone, together = self.tokenize(seam), read(seam + wording, question)
            same = common_length([alone, together])
            kept = len(state) - (len(alone) - same)
            if state[kept:] != alone[same:]:  # The state ends in one word that is longer than the seam.
                return Prompt(order, len(state), self.tokenize(wording) + self.closing)
            return Prompt(order, kept, together[same:] + self.closing)

        asked = [
            (question, [ask(question, order) for order in self.rotations(question)]) for question in request.questions
        ]
        # The root ends where the first of the prompts parts from the state's own tokens.
        shared = min(prompt.kept for _, prompts in asked for prompt in prompts)
        lead = state[: min(shared, len(self.tokenize(self.lead)))]
        frame = len(lead) + (self.opening.end if self.opening else 0)
        needs = [(frame + p.kept - shared + len(p.rest), question) for question, prompts in asked for p in prompts]
        body, dropped = read.fit(state[len(lead) : shared], needs)

        # What all prompts start with, if only a blank line, joins the root too. Each keeps its last token, to be read.
        stems = [state[shared:kept] + rest for _, prompts in asked for _, kept, rest in prompts]
        common = common_length([stem[:-1] for stem in stems])
        root = Segment(ids, self.opening) if (ids := lead + body + stems[0][:common]) else self.opening
        ends = (Segment(stem[common:], root).span(-1) for stem in stems)
        readings = []
        for question, prompts in asked:
            tokens, labels = self.label_ids(question), []
            for prompt in prompts:
                end = next(ends)
                labels += [Label(end, option, token) for option, token in zip(prompt.order, tokens, strict=True)]
            readings.append(Reading(question.type, None, [None] * len(tokens), labels))
        return Encoding(readings, [dropped] * len(readings))

    def rotations(self, question: Question) -> list[list[int]]:
        """The orders to show the options in. A scale keeps its own, and a noul has "Yes" first."""
        count = len(question.options)
        if count > len(ascii_uppercase):
            found = f"it has {count} options and a chat model has {len(ascii_uppercase)} letters to answer with"
            raise RequestError(f"question {question.id!r}: {found}; {USE_TOURNAMENT}", ("questions", question.id))
        if question.type == "noul":
            return [[1, 0]]
        orders = min(self.orders, count) if question.type == "choice" else 1
        return [[(turn * count // orders + slot) % count for slot in range(count)] for turn in range(orders)]

    def labels(self, question: Question) -> Sequence[str]:
        return (self.yes, self.no) if question.type == "noul" else ascii_uppercase[: len(question.options)]

    def label_ids(self, question: Question) -> list[int]:
        labels = self.labels(question)
        ids = [token for label in labels for token in self.tokenize(label)]
        if not len(ids) == len(set(ids) - {self.tokenizer.unk_token_id}) == len(labels):
            raise RequestError(
                f"question {question.id!r}: the labels {', '.join(labels)} are not one token each for this model; "
                "for a noul, name two that are in the layout's 'yes_no'",
                ("questions", question.id),
            )
        return ids

    def wording(self, question: Question, order: list[int]) -> str:
        labels = self.labels(question)
        shown = zip(labels, (question.options[index] for index in order), strict=True)
        if question.type == "noul":
            lines = [f"{label}: {text}" for label, option in shown if (text := render(option.description))]
            last = f"Answer {self.yes} or {self.no} only."
        else:
            lines = [f"{label}. {described(render(option.name), option.description)}" for label, option in shown]
            noun = "option" if question.type == "choice" else "level"
            last = f"Answer with the letter of the {noun} that fits best ({labels[0]} to {labels[-1]}) only."
        return "\n".join(filter(None, [render(question.instructions), *lines])) + "\n" + last


class ReadoutHead(Head):
    """The labels' rows of the backbone's LM head, with the `scale` and `softcap` that its architecture puts on them."""

    def __init__(self, config: OpenJevConfig, scale: float = 1.0, softcap: float | None = None) -> None:
        super().__init__()
        self.scale = scale
        self.softcap = softcap

    def forward(self, hidden: Tensor, reads: Reads, backbone: PreTrainedModel) -> Tensor:
        labels = reads.extra
        logits = self.token_logits(hidden[labels.rows], labels.tokens, backbone)
        zeros = logits.new_zeros(len(reads.owners))
        return zeros.index_add(0, labels.options, logits) / zeros.index_add(0, labels.options, torch.ones_like(logits))

    def token_logits(self, hidden: Tensor, tokens: Tensor, backbone: PreTrainedModel) -> Tensor:
        lm_head = backbone.get_output_embeddings()
        logits = (hidden * vocabulary_rows(weight_of(lm_head), tokens)).sum(dim=1)
        if lm_head.bias is not None:
            logits = logits + vocabulary_rows(weight_of(lm_head, "bias"), tokens)
        logits = logits * self.scale
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits


@torch.no_grad()
def match_lm_head(config: OpenJevConfig, backbone: PreTrainedModel) -> None:
    """Find the head settings that give the backbone's own logits, as architectures rescale them in several ways."""
    text = backbone.config.get_text_config()
    softcap = getattr(text, "final_logit_softcapping", None)
    factors = [getattr(text, name, None) or 1.0 for name in ("logit_scale", "logits_scaling", "lm_head_multiplier")]
    tokens = torch.arange(text.vocab_size // 2, text.vocab_size // 2 + 26, device=backbone.device)  # any ordinary ones
    ids = tokens[None, :2]
    hidden = backbone.eval().base_model(ids, use_cache=False).last_hidden_state[0, -1].float()
    expected = backbone(ids, use_cache=False).logits[0, -1, tokens].float()

    def error(scale: float) -> float:
        found = ReadoutHead(config, scale, softcap).token_logits(hidden, tokens, backbone)
        return float((found - expected).norm() / expected.norm())

    scale = min([*factors, *(1 / factor for factor in factors)], key=error)
    if error(scale) > 0.02:  # a few times the rounding of bfloat16
        raise ValueError(f"a {text.model_type} model does not take its logits straight from its LM head; use another")
    config.head = {"scale": scale, "softcap": softcap} | config.head
