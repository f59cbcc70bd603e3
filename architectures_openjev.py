"""Which adapter runs which architecture."""

from __future__ import annotations

from transformers import PreTrainedConfig

from .backbones_openjev import Adapter, AttentionStack, BertStack, Rows
from .deberta_openjev import Deberta
from .gated_delta_openjev import GatedDeltaStack
from .modernbert_openjev import ModernBert

# An architecture is listed only once a test shows it equal to one row per branch.
ADAPTERS: dict[str, type[Adapter]] = {
    "bert": BertStack,
    "deberta-v2": Deberta,
    "llama": AttentionStack,
    "mistral": AttentionStack,
    "modernbert": ModernBert,
    "qwen2": AttentionStack,
    "qwen3": AttentionStack,
    "qwen3_5": GatedDeltaStack,
    "qwen3_5_text": GatedDeltaStack,
    "roberta": BertStack,
    "xlm-roberta": BertStack,
}


def adapter_class(config: PreTrainedConfig) -> type[Adapter]:
    """The fastest adapter that is exact for this backbone."""
    kind = ADAPTERS.get(config.model_type, Rows)
    return kind if kind.fits(config) else Rows
