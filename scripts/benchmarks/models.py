"""The models that are timed. Speed does not depend on the weights' values, so random ones can stand in."""

from __future__ import annotations

import torch
from transformers import AutoConfig, AutoTokenizer

from openjev import OpenJevConfig, OpenJevModel, OpenJevTokenizer
from openjev.loading import shipped_model

NLI = "cross-encoder/nli-deberta-v3-base"
MODERNBERT = "answerdotai/ModernBERT-base"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"

MODERNBERT_LARGE = {"hidden_size": 1024, "num_hidden_layers": 28, "num_attention_heads": 16, "intermediate_size": 2624}
LAYA_BUDGETS = {"max_question_tokens": 192, "max_option_tokens": 48}
QWEN_SIZES = {
    "0.5B": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "vocab_size": 49152,
    },
    "4B": {
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
        "vocab_size": 248320,
    },
}


def random_model(name: str, family: str, device: torch.device, dtype: torch.dtype, **sizes: int) -> OpenJevModel:
    """A model of the published backbone's shape, or of other `sizes`. Only its config and tokenizer are fetched."""
    config = AutoConfig.from_pretrained(name)
    if sizes:
        config = AutoConfig.for_model(**config.to_dict() | sizes | {"layer_types": None})
    tokenizer = AutoTokenizer.from_pretrained(name)
    with device:
        return OpenJevModel.from_backbone(config, family, tokenizer=tokenizer, dtype=dtype, max_branch_tokens=8192)


def random_shipped(device: torch.device, dtype: torch.dtype) -> OpenJevModel:
    config = OpenJevConfig.from_pretrained(shipped_model())
    settings = {name: getattr(config, name) for name in ("head", "layout", "max_branch_tokens")}
    tokenizer = OpenJevTokenizer.from_pretrained(shipped_model())
    with device:
        return OpenJevModel.from_backbone(config.text_config, tokenizer=tokenizer, dtype=dtype, **settings)


def random_qwen(size: str, device: torch.device, dtype: torch.dtype) -> OpenJevModel:
    """A branch model on Qwen3.5; "4B" has the shape of OpenJev-4B. The tokenizer is another byte-level BPE."""
    config = AutoConfig.for_model("qwen3_5_text", head_dim=256, linear_num_key_heads=16, **QWEN_SIZES[size])
    with device:
        return OpenJevModel.from_backbone(config, tokenizer=AutoTokenizer.from_pretrained(CHAT), dtype=dtype)
