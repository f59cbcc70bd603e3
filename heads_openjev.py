"""Heads map the hidden states that were read to one logit for each option."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedConfig, PreTrainedModel

from .attention_openjev import TreeAttention
from .backbones_openjev import weight_of
from .configuration_openjev import OpenJevConfig
from .inputs_openjev import Reads

# How each packed sequence classifier turns pooled states, [n, width], into class logits.
CLASSIFIERS: dict[str, Callable[[PreTrainedModel, Tensor], Tensor]] = {
    "bert": lambda model, x: model.classifier(model.bert.pooler(x[:, None])),
    "deberta-v2": lambda model, x: model.classifier(model.pooler(x[:, None])),
    "modernbert": lambda model, x: model.classifier(model.head(x)),
    "roberta": lambda model, x: model.classifier(x[:, None]),
    "xlm-roberta": lambda model, x: model.classifier(x[:, None]),
}


class Head(nn.Module):
    """The base of every head. A subclass takes its settings from `config.head`.

    `forward(hidden, reads, backbone)` gets the kept hidden states in float32 and returns logits, [options].
    """

    capturable = True  # False for a head that reads tensors on the host, and so cannot join a CUDA graph

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to any device, but not into half precision."""

        def keep_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            narrowed = moved.dtype != tensor.dtype and moved.dtype in (torch.float16, torch.bfloat16)
            return tensor.to(moved.device) if narrowed else moved

        return super()._apply(keep_precision, recurse)


def entailment_label(config: PreTrainedConfig) -> int | None:
    """The index of the "entailment" class, if this is the config of an NLI model."""
    labels = config.id2label or {}
    return next((int(index) for index, name in labels.items() if name.lower().startswith("entail")), None)


class EntailmentHead(Head):
    """The log-odds of entailment under the backbone's own NLI classifier. An option with no text has logit 0."""

    def __init__(self, config: OpenJevConfig) -> None:
        super().__init__()
        if (label := entailment_label(config.text_config)) is None:
            raise ValueError(f"the backbone is no NLI model: {config.text_config.id2label} has no 'entailment' label")
        self.label = label

    def forward(self, hidden: Tensor, reads: Reads, backbone: PreTrainedModel) -> Tensor:
        logits = reads.options.mean(hidden)
        if classify := CLASSIFIERS.get(backbone.config.model_type):  # Any other has classified its rows already.
            logits = classify(backbone, logits.to(backbone.dtype)).to(hidden)
        others = torch.cat([logits[:, : self.label], logits[:, self.label + 1 :]], dim=1)
        return (logits[:, self.label] - others.logsumexp(dim=1)) * (reads.options.sizes > 0)


def self_attention(module: nn.MultiheadAttention, x: Tensor, attention: TreeAttention) -> Tensor:
    """Run the weights of a `MultiheadAttention` on packed rows, [rows, width]."""
    qkv = linear(x, *_input_projection(module)).unflatten(1, (3, module.num_heads, -1))
    query, key, value = qkv.unbind(1)
    return module.out_proj(attention(query, key, value, dropout=module.dropout * module.training).flatten(1))


def cross_attention(module: nn.MultiheadAttention, x: Tensor, memory: Tensor, attention: TreeAttention) -> Tensor:
    """As `self_attention`, with keys and values from `memory`."""
    projected = project(module, x, memory)
    return module.out_proj(attention(*projected, dropout=module.dropout * module.training).flatten(1))


def project(module: nn.MultiheadAttention, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The queries of `x`, and the keys and values of `memory`, each [rows, heads, width]."""
    (weight, bias), width = _input_projection(module), module.embed_dim
    key, value = linear(memory, weight[width:], bias[width:]).unflatten(1, (2, module.num_heads, -1)).unbind(1)
    return linear(x, weight[:width], bias[:width]).unflatten(1, (module.num_heads, -1)), key, value


def _input_projection(module: nn.MultiheadAttention) -> tuple[Tensor, Tensor]:
    return weight_of(module, "in_proj_weight"), weight_of(module, "in_proj_bias")


def vocabulary_rows(weight: Tensor, tokens: Tensor) -> Tensor:
    """Some rows of an embedding or LM head, in float32, wherever that matrix lives."""
    return weight[tokens.to(weight.device)].to(tokens.device, torch.float32)


class InteractorBlock(nn.Module):
    def __init__(self, width: int, heads: int, ffn_dim: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, dropout)
        self.ffn_norm = nn.LayerNorm(width)
        self.ffn = nn.Sequential(nn.Linear(width, ffn_dim), nn.GELU(), nn.Linear(ffn_dim, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, siblings: TreeAttention) -> Tensor:
        x = x + self.dropout(self_attention(self.attention, self.attention_norm(x), siblings))
        return x + self.dropout(self.ffn(self.ffn_norm(x)))


class OptionSetHead(Head):
    """The Option Set Interactor: a question's options attend to each other, with no order, and then are scored.

    Over an NLI classifier the score is added to the entailment logit and starts at zero, so training starts from
    what the backbone already knows.
    """

    def __init__(
        self,
        config: OpenJevConfig,
        set_dim: int = 512,
        set_layers: int = 2,
        set_heads: int = 8,
        ffn_dim: int = 2048,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.question_projection = nn.Linear(config.hidden_size, set_dim)
        self.option_projection = nn.Linear(config.hidden_size, set_dim)
        blocks = nn.ModuleList(InteractorBlock(set_dim, set_heads, ffn_dim, dropout) for _ in range(set_layers))
        self.interactor = nn.ModuleDict({"blocks": blocks})
        self.question_compatibility = nn.Linear(set_dim, set_dim, bias=False)
        self.option_compatibility = nn.Linear(set_dim, set_dim, bias=False)
        self.prior = None if config.backbone_class == "AutoModel" else EntailmentHead(config)

        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                nn.init.xavier_uniform_(parameter)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)
        nn.init.xavier_uniform_(self.question_compatibility.weight, gain=0.1)
        nn.init.xavier_uniform_(self.option_compatibility.weight, gain=0.0 if self.prior else 0.1)

    def forward(self, hidden: Tensor, reads: Reads, backbone: PreTrainedModel) -> Tensor:
        questions = self.question_projection(reads.questions.mean(hidden))
        options = self.option_projection(reads.options.mean(hidden)) + questions[reads.owners]
        siblings = TreeAttention(reads.siblings)
        for block in self.interactor["blocks"].children():
            options = block(options, siblings)
        matches = self.question_compatibility(questions)[reads.owners] * self.option_compatibility(options)
        logits = matches.sum(dim=1) * options.shape[1] ** -0.5
        return logits + self.prior(hidden, reads, backbone) if self.prior else logits
