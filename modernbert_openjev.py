"""ModernBERT on the packed path. Its queries and keys turn together, in a third of the stock module's operations."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.modernbert.modeling_modernbert import ModernBertAttention

from .attention_openjev import TreeAttention
from .backbones_openjev import AttentionStack
from .inputs_openjev import Pack


class ModernBert(AttentionStack):
    def __init__(self, backbone: PreTrainedModel) -> None:
        super().__init__(backbone)
        for layer in self.stack.layers:
            layer.attn.__class__ = PackedAttention

    def run(self, pack: Pack) -> Tensor:
        model, attention = self.stack, TreeAttention(pack.tree, pack.past)
        hidden, kinds = model.embeddings(input_ids=pack.ids[None]), model.config.layer_types
        turns = {kind: _turns(*model.rotary_emb(hidden, pack.positions[None], kind)) for kind in set(kinds)}
        for layer, kind in zip(model.layers, kinds, strict=True):
            hidden = layer(hidden, attention_mask=attention, position_embeddings=turns[kind])
        return model.final_norm(hidden[0, pack.keep.to(hidden.device)])


def _turns(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of a head and of its swapped halves, [tokens, 1, 1, width]. In float32, as the stock module turns."""
    first, second = sin.chunk(2, dim=-1)
    return cos[0, :, None, None].float(), torch.cat([-first, second], dim=-1)[0, :, None, None].float()


class PackedAttention(ModernBertAttention):
    """The stock module, which runs packed when its mask is a `TreeAttention` and as usual otherwise."""

    def forward(
        self, hidden_states: Tensor, position_embeddings: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> tuple[Tensor, Any]:
        if not isinstance(attention := attention_mask, TreeAttention):
            return super().forward(hidden_states, position_embeddings, attention_mask, **kwargs)
        cos, sin = position_embeddings
        qkv = self.Wqkv(hidden_states).view(hidden_states.shape[1], 3, -1, self.head_dim)
        pair = qkv[:, :2]
        query, key = (pair * cos).addcmul_(pair.roll(self.head_dim // 2, -1), sin).to(qkv.dtype).unbind(1)
        dropout = self.attention_dropout if self.training else 0.0
        output = attention(query, key, qkv[:, 2], dropout=dropout, window=self.sliding_window)
        return self.out_drop(self.Wo(output.reshape(hidden_states.shape))), None
