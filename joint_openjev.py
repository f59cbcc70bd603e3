"""The joint family (Clef): one row for a request and its images, and a head that decides all its questions together."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, gelu
from transformers import PreTrainedModel

from .attention_openjev import TreeAttention
from .backbones_openjev import weight_of
from .configuration_openjev import OpenJevConfig
from .heads_openjev import Head, cross_attention, self_attention, vocabulary_rows
from .images_openjev import ImageReader, sees_images
from .inputs_openjev import Reads
from .layouts_openjev import Layout, Reader
from .packing_openjev import Encoding, Reading, Segment
from .questions_openjev import Question, Request, render
from .tokenization_openjev import OpenJevTokenizer

OPENING = (
    "<|im_start|>system\nRead the complete state and schema. Decide every field jointly. "
    "Each answer must be exactly one of that field's allowed options.<|im_end|>\n<|im_start|>user\nSTATE:\n"
)
CLOSING = "\n<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nJOINT SCHEMA DECISIONS:"
NOUL_SIDES = {
    "false": "The proposition is false or the answer is no.",
    "true": "The proposition is true or the answer is yes.",
}
TYPE_ROWS = 3  # noul, choice, score: QUESTION_TYPES, moved round by one
MAX_LOG_SCALE = math.log(100)


class JointLayout(Layout):
    """A chat prompt with the images, the state and a schema of all questions. Each piece is tokenised on its own.

    Args:
        image_processor: Settings of `Qwen2VLImageProcessor`, where they differ from Qwen3.5's.
    """

    questions_meet = True

    def __init__(
        self, config: OpenJevConfig, tokenizer: OpenJevTokenizer, image_processor: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(config, tokenizer)
        self.opening, self.closing = (tokenizer.encode(text, add_special_tokens=False) for text in (OPENING, CLOSING))
        self.reads_images = sees_images(config.text_config)
        self.image_settings = image_processor or {}

    @cached_property
    def read_images(self) -> ImageReader:
        return ImageReader(self.config.text_config, self.image_settings)

    def arrange(self, request: Request, read: Reader) -> Encoding:
        state = read.state(render(request.state, compact=True))
        schema = [*self.tokenize("\n\nSCHEMA FIELDS:\n")]
        fields = [self.add_field(schema, n, question, read) for n, question in enumerate(request.questions, 1)]
        front, back, patches = self.opening, schema + self.closing, None
        if request.images and len(front + back) <= read.limit:
            pads, patches = self.read_images(request.images, read.limit - len(front + back))
            front = front + pads + self.tokenize("\n")
        state, dropped = read.fit_row(state, request, len(front) + len(back))

        row, shift = Segment(front + state + back, images=patches), len(front) + len(state)
        readings = []
        for question, field in zip(request.questions, fields, strict=True):
            prompt, *options = (row.span(shift + start, shift + stop) for start, stop in field)
            readings.append(Reading(question.type, prompt, options, row=row, joint=True))
        return Encoding(readings, [dropped] * len(readings))

    def add_field(self, schema: list[int], number: int, question: Question, read: Reader) -> list[tuple[int, int]]:
        """Append one question. Returns where its instructions stand, then its options in the request's order."""

        def add(text: str) -> tuple[int, int]:
            start = len(schema)
            schema.extend(read(text, question))
            return start, len(schema)

        add(f"\nFIELD {number}\nID: {question.id}\nTYPE: {question.type}\nINSTRUCTION: ")
        prompt = add(render(question.instructions, compact=True) or question.id)
        add("\nALLOWED OPTIONS:\n")
        texts, places = self.option_texts(question), {}
        for slot, index in enumerate(self.option_order(question), 1):
            add(f"OPTION {slot}: ")
            places[index] = add(texts[index])
            add("\n")
        add("END FIELD\n")
        return [prompt, *(places[index] for index in range(len(texts)))]

    @staticmethod
    def option_order(question: Question) -> list[int]:
        """A choice's options are shown by name, a score's by level, and "true" before "false"."""
        keys = question.keys
        if question.type == "score":
            return list(range(len(keys)))
        return sorted(range(len(keys)), key=keys.__getitem__, reverse=question.type == "noul")

    @staticmethod
    def option_texts(question: Question) -> list[str]:
        texts = []
        for key, option in zip(question.keys, question.options, strict=True):
            description = option.name if question.type == "score" else option.description
            description = description if option.listed else NOUL_SIDES[key]
            entry = {"option_id": key} if description is None else {"option_id": key, "description": description}
            texts.append(render(entry, compact=True))
        return texts


def _two_layers(inputs: int, inner: int, outputs: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, inner), nn.GELU(), nn.Dropout(dropout), nn.Linear(inner, outputs))


class EvidenceLayer(nn.Module):
    """Each option gathers evidence from the row."""

    def __init__(self, width: int, heads: int, feedforward: int, dropout: float) -> None:
        super().__init__()
        self.query_norm, self.memory_norm, self.feedforward_norm = (nn.LayerNorm(width) for _ in range(3))
        self.attention = nn.MultiheadAttention(width, heads, dropout)
        self.feedforward = _two_layers(width, feedforward, width, dropout)

    def forward(self, options: Tensor, memory: Tensor, to_row: TreeAttention) -> Tensor:
        options = options + cross_attention(self.attention, self.query_norm(options), self.memory_norm(memory), to_row)
        return options + self.feedforward(self.feedforward_norm(options))


class FieldLayer(nn.Module):
    """Each question looks at the others of its request, then at the row."""

    def __init__(self, width: int, heads: int, feedforward: int, dropout: float) -> None:
        super().__init__()
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.self_attn, self.multihead_attn = (nn.MultiheadAttention(width, heads, dropout) for _ in range(2))
        self.linear1, self.linear2 = nn.Linear(width, feedforward), nn.Linear(feedforward, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, fields: Tensor, memory: Tensor, to_fields: TreeAttention, to_row: TreeAttention) -> Tensor:
        fields = fields + self_attention(self.self_attn, self.norm1(fields), to_fields)
        fields = fields + cross_attention(self.multihead_attn, self.norm2(fields), memory, to_row)
        return fields + self.linear2(self.dropout(gelu(self.linear1(self.norm3(fields)))))


class JointHead(Head):
    """Scores an option by its own words, and by how it matches its question once both have looked at the row."""

    capturable = False  # The shapes of its plan follow each row's exact length, and images are laid out on the host.

    def __init__(
        self,
        config: OpenJevConfig,
        width: int = 256,
        heads: int = 4,
        feedforward: int = 1024,
        routing_layers: int = 2,
        layers: int = 2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()

        def projection() -> nn.Linear:
            return nn.Linear(config.hidden_size, width, bias=False)

        self.hidden_norm = nn.LayerNorm(config.hidden_size)
        self.memory_projection = projection()
        self.question_projection = projection()
        self.global_projection = projection()
        self.option_context_projection = projection()
        self.option_lexical_projection = projection()
        self.option_question_projection = projection()
        self.type_embedding = nn.Embedding(TYPE_ROWS, width)
        sizes = width, heads, feedforward, dropout
        self.evidence_layers = nn.ModuleList(EvidenceLayer(*sizes) for _ in range(routing_layers))
        self.layers = nn.ModuleList(FieldLayer(*sizes) for _ in range(layers))
        self.option_summary_norm, self.field_norm, self.option_norm = (nn.LayerNorm(width) for _ in range(3))
        self.residual_scorer = _two_layers(4 * width, width, 1, dropout)
        self.prior_logit_scale = nn.Parameter(torch.tensor(0.0))
        self.joint_logit_scale = nn.Parameter(torch.tensor(math.log(10)))
        self.residual_gate = nn.Parameter(torch.tensor(0.0))

    def forward(self, hidden: Tensor, reads: Reads, backbone: PreTrainedModel) -> Tensor:
        rows, owners = reads.extra, reads.owners
        hidden = self.hidden_norm(hidden)
        memory, questions, ends = self.memory_projection(hidden), reads.questions.mean(hidden), hidden[rows.ends]
        words = self.words(reads, backbone)

        options = self.option_context_projection(reads.options.mean(hidden)) + self.option_lexical_projection(words)
        options = options + self.option_question_projection(questions)[owners]
        to_row = TreeAttention(rows.options_to_row)
        for layer in self.evidence_layers:
            options = layer(options, memory, to_row)

        fields = self.question_projection(questions)
        fields = fields + self.option_summary_norm(self.summaries(fields, options, reads))
        fields = fields + self.global_projection(ends) + self.type_embedding((reads.types + 1) % TYPE_ROWS)
        to_fields, to_row = TreeAttention(rows.questions_to_questions), TreeAttention(rows.questions_to_row)
        for layer in self.layers:
            fields = layer(fields, memory, to_fields, to_row)

        u, v = self.field_norm(fields)[owners], self.option_norm(options)
        residual = self.residual_scorer(torch.cat([u, v, u * v, (u - v).abs()], dim=1))[:, 0]
        prior = _scale(self.prior_logit_scale) * cosine_similarity(words, (questions + ends)[owners], eps=1e-12)
        match = _scale(self.joint_logit_scale) * cosine_similarity(u, v, eps=1e-8)
        return prior + self.residual_gate.sigmoid() * (match + residual)

    @staticmethod
    def words(reads: Reads, backbone: PreTrainedModel) -> Tensor:
        """The mean over each option's tokens of the LM head's rows, or of the input embeddings if there is none."""
        table = backbone.get_output_embeddings() or backbone.get_input_embeddings()
        vectors = vocabulary_rows(weight_of(table), reads.extra.ids[reads.options.rows])
        return reads.options._replace(rows=torch.arange(len(vectors), device=vectors.device)).mean(vectors)

    @staticmethod
    def summaries(fields: Tensor, options: Tensor, reads: Reads) -> Tensor:
        """Each question's options, averaged by their match with it."""
        places = reads.owners, reads.slots
        matches = (options * fields[reads.owners]).sum(dim=1) * options.shape[1] ** -0.5
        shares = matches.new_full((len(fields), reads.width), -torch.inf).index_put(places, matches).softmax(dim=1)
        return torch.zeros_like(fields).index_add(0, reads.owners, shares[places][:, None] * options)


def _scale(log_scale: Tensor) -> Tensor:
    return log_scale.clamp(max=MAX_LOG_SCALE).exp()
