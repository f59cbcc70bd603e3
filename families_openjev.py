"""The table of families, each a layout and a head."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import PreTrainedConfig, PreTrainedModel

from .architectures_openjev import ADAPTERS, adapter_class
from .backbones_openjev import Adapter, ClassifierRows, is_causal
from .configuration_openjev import OpenJevConfig
from .heads_openjev import CLASSIFIERS, EntailmentHead, Head, OptionSetHead, entailment_label
from .layouts_openjev import Hypotheses, Layout, PairedBranches, TaggedBranches
from .tokenization_openjev import OpenJevTokenizer

CLASSIFIER = "AutoModelForSequenceClassification"


class Family(NamedTuple):
    layout: Callable[..., Layout]  # (config, tokenizer, **config.layout)
    head: Callable[..., Head]  # (config, **config.head)
    backbone_class: Callable[[PreTrainedConfig], str]  # the auto class that loads a new backbone
    nested: bool = False  # whether segments have children


def _branch_layout(config: OpenJevConfig, tokenizer: OpenJevTokenizer, **settings: Any) -> Layout:
    return (TaggedBranches if is_causal(config.text_config) else PairedBranches)(config, tokenizer, **settings)


def _branch_backbone_class(config: PreTrainedConfig) -> str:
    return CLASSIFIER if entailment_label(config) is not None and config.model_type in CLASSIFIERS else "AutoModel"


FAMILIES = {
    "branch": Family(_branch_layout, OptionSetHead, _branch_backbone_class, nested=True),
    "entailment": Family(Hypotheses, EntailmentHead, lambda config: CLASSIFIER),
}


def family_named(name: str) -> Family:
    if name not in FAMILIES:
        raise ValueError(f"unknown family {name!r}; use one of {', '.join(map(repr, FAMILIES))}")
    return FAMILIES[name]


def adapt(backbone: PreTrainedModel, config: OpenJevConfig) -> Adapter:
    """The fastest adapter that is exact for this backbone."""
    model_type = backbone.config.model_type
    kind = adapter_class(backbone.config)
    if config.backbone_class == CLASSIFIER and model_type not in CLASSIFIERS:
        kind = ClassifierRows
    adapter = kind(backbone)
    if family_named(config.family).nested and not adapter.takes_trees:
        raise ValueError(
            f"this {model_type} encoder cannot take the tree mask that the {config.family} family needs; "
            f"use family='span', or one of {', '.join(ADAPTERS)}, or any causal model"
        )
    return adapter
