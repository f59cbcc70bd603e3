"""Adapters that run packed segments on a stock Transformers module. They know nothing of questions."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from .attention_openjev import Array, TreeAttention, pad_rows
from .inputs_openjev import Forest, Pack

ATTENTION_NAME = "openjev_tree"


def is_causal(config: PreTrainedConfig) -> bool:
    """Whether each token of this architecture sees only those before it."""
    config = config.get_text_config()
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:  # BERT and its kin double as decoders on request.
        return getattr(config, "is_decoder", False)
    both_ways = getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True)
    return config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not (both_ways or config.is_encoder_decoder)


def weight_of(module: Any, name: str = "weight") -> Tensor:
    """A parameter that is read without calling its module, and so past anything that wraps the call."""
    if hasattr(module, "base_layer"):
        raise ValueError(f"an adapter on {module.base_layer} would have no effect; take it out of target_modules")
    weight = getattr(module, name)
    if weight.is_meta:  # Accelerate has offloaded it.
        return module._hf_hook.weights_map[name].to(module._hf_hook.execution_device)
    return weight


class Adapter:
    """Runs passes on one backbone, through that module's own parameters, so PEFT, quantisation and sharding work."""

    def __init__(self, backbone: PreTrainedModel) -> None:
        self.backbone = backbone
        self.causal = is_causal(backbone.config)
        self.capturable = False  # Whether `run` never reads a tensor's values on the host, as a CUDA graph requires.
        self.resumable = False  # Whether `run` can go on from `pack.past`.

    @staticmethod
    def fits(config: PreTrainedConfig) -> bool:
        """Whether this adapter is exact for a particular variant of its architectures."""
        return True

    @property
    def takes_trees(self) -> bool:
        """Whether a segment can be kept from seeing its children."""
        return True

    def plan(self, forest: Forest) -> Any:
        """Anything more that `run` needs, as nested NumPy arrays. It arrives as `pack.extra`, on the device."""
        return None

    def run(self, pack: Pack) -> Tensor:
        """The last hidden states of `pack.keep`, [kept, width]."""
        raise NotImplementedError


class AttentionStack(Adapter):
    """Models whose tokens meet only in Transformers' attention interface: the stock forward runs with ours in it."""

    def __init__(self, backbone: PreTrainedModel) -> None:
        super().__init__(backbone)
        rotary = str(getattr(self.stack.config, "rope_parameters", None))
        # These two rescale by the furthest position of the pass.
        self.capturable = self.resumable = "dynamic" not in rotary and "longrope" not in rotary

    @property
    def stack(self) -> PreTrainedModel:
        return self.backbone.base_model

    def run(self, pack: Pack) -> Tensor:
        stack = self.stack
        if stack.config._attn_implementation != ATTENTION_NAME:
            stack.config._attn_implementation = ATTENTION_NAME
        hidden = stack(**self.arguments(pack)).last_hidden_state[0]
        return hidden[pack.keep.to(hidden.device)]

    def arguments(self, pack: Pack) -> dict[str, Any]:
        return {
            "input_ids": pack.ids[None],
            "position_ids": pack.positions[None],
            # Any 4D mask stops the model from building one over the whole pack. Our attention does not read it.
            "attention_mask": pack.ids.new_empty((1, 1, 0, 0), dtype=torch.bool),
            "tree_attention": TreeAttention(pack.tree, pack.past),
            "use_cache": False,
        }


class BertStack(AttentionStack):
    def arguments(self, pack: Pack) -> dict[str, Any]:
        first = getattr(self.stack.embeddings, "padding_idx", -1) + 1  # RoBERTa counts from just past the padding id.
        return super().arguments(pack) | {
            "position_ids": pack.positions[None] + first,
            "token_type_ids": pack.types[None].clamp(max=self.stack.config.type_vocab_size - 1),
        }


def tree_attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree_attention: TreeAttention | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface. Without a tree it is plain SDPA, so the backbone still works on its own."""
    if tree_attention is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    output = tree_attention(query, key, value, kwargs["scaling"], kwargs["dropout"], kwargs.get("sliding_window"))
    return output[None], None


AttentionInterface.register(ATTENTION_NAME, tree_attention_forward)
AttentionMaskInterface.register(ATTENTION_NAME, sdpa_mask)


class Rows(Adapter):
    """Any other model: each path from a root to a leaf is one padded row of its plain forward."""

    @property
    def takes_trees(self) -> bool:
        return self.causal

    def plan(self, forest: Forest) -> list[tuple[Array, Array]]:
        """Stacks of (token indices, lengths), each of rows about equally long and no larger than the pass."""
        stops = np.cumsum(forest.lengths)
        paths: list[Array] = []
        for length, stop, parent in zip(forest.lengths, stops, forest.parents, strict=True):
            own = np.arange(stop - length, stop)
            paths.append(own if parent is None else np.concatenate([paths[parent], own]))
        inner = set(forest.parents)
        rows = sorted((path for index, path in enumerate(paths) if index not in inner), key=len, reverse=True)
        stacks = []
        while rows:
            count = sum(2 * len(row) > len(rows[0]) for row in rows[: stops[-1] // len(rows[0])])
            stacks.append((pad_rows(rows[:count]), np.array([len(row) for row in rows[:count]])))
            del rows[:count]
        return stacks

    def run(self, pack: Pack) -> Tensor:
        found, states = [], []
        wanted = torch.zeros_like(pack.ids, dtype=torch.bool).index_fill_(0, pack.keep, True)
        for tokens, lengths in pack.extra:
            real = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
            ids = pack.ids[tokens].masked_fill(~real, getattr(self.backbone.config, "pad_token_id", None) or 0)
            inputs = {"input_ids": ids, "attention_mask": real.long()}
            if getattr(self.backbone.config, "type_vocab_size", 0) > 1:
                inputs["token_type_ids"] = pack.types[tokens]
            read = real & wanted[tokens]
            found.append(tokens[read])
            states.append(self.run_rows(inputs)[read])
        tokens, order = torch.cat(found).sort()
        return torch.cat(states)[order[torch.searchsorted(tokens, pack.keep)]]

    def run_rows(self, inputs: dict[str, Tensor]) -> Tensor:
        """[rows, tokens, width]"""
        return self.backbone.base_model(**inputs, **({"use_cache": False} if self.causal else {})).last_hidden_state


class ClassifierRows(Rows):
    """A sequence classifier whose pooling we do not know: each token's "hidden state" is its row's class logits."""

    @property
    def takes_trees(self) -> bool:
        return False

    def run_rows(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.backbone(**inputs).logits[:, None].expand(-1, inputs["input_ids"].shape[1], -1)
