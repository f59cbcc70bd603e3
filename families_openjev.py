"""The table of families, each a layout and a head."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import PreTrainedConfig, PreTrainedModel

from .architectures_openjev import ADAPTERS, adapter_class
from .backbones_openjev import Adapter, ClassifierRows, is_causal
from .configuration_openjev import OpenJevConfig
from .heads_openjev import CLASSIFIERS, EntailmentHead, Head, OptionSetHead, entailment_label
from .images_openjev import sees_images
from .joint_openjev import JointHead, JointLayout
from .layouts_openjev import Hypotheses, Layout, PairedBranches, TaggedBranches
from .marker_openjev import MarkerHead, MarkerLayout
from .readout_openjev import ReadoutHead, ReadoutLayout, match_lm_head
from .span_openjev import SpanHead, SpanLayout
from .tokenization_openjev import OpenJevTokenizer
from .vision_openjev import WithImages

CLASSIFIER = "AutoModelForSequenceClassification"
LANGUAGE_MODEL = "AutoModelForCausalLM"
VISION_LANGUAGE_MODEL = "AutoModelForImageTextToText"


class Family(NamedTuple):
    layout: Callable[..., Layout]  # (config, tokenizer, **config.layout)
    head: Callable[..., Head]  # (config, **config.head)
    backbone_class: Callable[[PreTrainedConfig], str]  # the auto class that loads a new backbone
    nested: bool = False  # whether segments have children
    prepare: Callable[..., None] | None = None  # (config, backbone): completes the config of a new model


def _branch_layout(config: OpenJevConfig, tokenizer: OpenJevTokenizer, **settings: Any) -> Layout:
    return (TaggedBranches if is_causal(config.text_config) else PairedBranches)(config, tokenizer, **settings)


def _branch_backbone_class(config: PreTrainedConfig) -> str:
    return CLASSIFIER if entailment_label(config) is not None and config.model_type in CLASSIFIERS else "AutoModel"


def _joint_backbone_class(config: PreTrainedConfig) -> str:
    return VISION_LANGUAGE_MODEL if sees_images(config) else LANGUAGE_MODEL if is_causal(config) else "AutoModel"


FAMILIES = {
    "branch": Family(_branch_layout, OptionSetHead, _branch_backbone_class, nested=True),
    "entailment": Family(Hypotheses, EntailmentHead, lambda config: CLASSIFIER),
    "readout": Family(ReadoutLayout, ReadoutHead, lambda config: LANGUAGE_MODEL, nested=True, prepare=match_lm_head),
    "span": Family(SpanLayout, SpanHead, lambda config: "AutoModel"),
    "marker": Family(MarkerLayout, MarkerHead, lambda config: "AutoModel"),
    "joint": Family(JointLayout, JointHead, _joint_backbone_class),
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
    return WithImages(adapter) if config.backbone_class == VISION_LANGUAGE_MODEL else adapter
