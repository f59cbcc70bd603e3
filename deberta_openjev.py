"""DeBERTa-v2 and v3 on the packed path, where relative positions come from differences of position ids."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.deberta_v2.modeling_deberta_v2 import (
    DebertaV2Encoder,
    DisentangledSelfAttention,
    make_log_bucket_position,
)

from .attention_openjev import TreeAttention
from .backbones_openjev import Adapter, weight_of
from .inputs_openjev import Pack
from .kernels_openjev import RelativeScores, attend
from .products_openjev import PackedLinear
from .snapshots_openjev import fingerprint, sample


class Deberta(Adapter):
    def __init__(self, backbone: PreTrainedModel) -> None:
        super().__init__(backbone)
        self.capturable = self.resumable = True
        for layer in backbone.base_model.encoder.layer:
            layer.attention.self.__class__ = PackedSelfAttention

    @staticmethod
    def fits(config: PreTrainedConfig) -> bool:
        """False for the variants with a convolution, which would mix neighbouring segments, or a partial bias."""
        both_biases = getattr(config, "relative_attention", False) and {"c2p", "p2c"} <= set(config.pos_att_type or ())
        return both_biases and not getattr(config, "conv_kernel_size", 0)

    def run(self, pack: Pack) -> Tensor:
        model = self.backbone.base_model
        attention = RelativeAttention(pack, model.encoder)
        hidden = model.embeddings(pack.ids[None], pack.types[None], pack.positions[None])
        *layers, last = model.encoder.layer
        for layer in layers:
            hidden, _ = layer(hidden, attention)
        # Past its attention, the last layer matters only for the tokens that are read.
        return last(hidden, attention, hidden[:, pack.keep.to(hidden.device)])[0][0]


class RelativeAttention(TreeAttention):
    """Tree attention with scores for relative positions, from the rows of their table that the pass can reach."""

    def __init__(self, pack: Pack, encoder: DebertaV2Encoder) -> None:
        super().__init__(pack.tree, pack.past)
        self.keep = pack.keep
        table = weight_of(encoder.rel_embeddings)
        self.table = encoder.LayerNorm(table) if "layer_norm" in encoder.norm_rel_ebd else table
        limit = encoder.max_relative_positions
        self._host_rows = _rows_by_distance(encoder.position_buckets, limit, torch.device("cpu"))
        self.used = self._rows_within(pack.tree.reach)
        self.rows = _rows_by_distance(encoder.position_buckets, limit, pack.ids.device) - self.used.start
        self.indices = [self.rows[self.distances(tile).clamp_(-limit, limit).add_(limit)] for tile in pack.tree.tiles]
        self.slices = []
        for tile, index in zip(pack.tree.tiles, self.indices, strict=True):
            own = self._rows_within(tile.reach)
            self.slices.append(slice(own.start - self.used.start, own.stop - self.used.start))
            index -= own.start - self.used.start

    def _rows_within(self, distance: int) -> slice:
        limit = len(self._host_rows) // 2
        reached = self._host_rows[max(limit - distance, 0) : limit + distance + 1]
        return slice(int(reached[0]), int(reached[-1]) + 1)

    def mix(self, query: Tensor, key: Tensor, value: Tensor, table: tuple[Tensor, Tensor], dropout: float) -> Tensor:
        """`table` holds the `used` rows as queries and as keys, [heads, rows, width]."""
        as_queries, as_keys = table
        scale = (3 * query.shape[2]) ** -0.5
        if self.tree.key_ranges is not None:
            scores = RelativeScores(query.transpose(0, 1) @ as_keys.mT, key.transpose(0, 1) @ as_queries.mT, self.rows)
            return attend(query, key, value, self.tree, scale, None, scores)

        def bias(tile: int, heads: slice, query: Tensor, key: Tensor) -> Tensor:
            rows, index = self.slices[tile], self.indices[tile].to(query.device).expand(-1, query.shape[1], -1, -1)
            to_positions = (query @ as_keys[heads, rows].mT).gather(3, index)
            return to_positions.add_((as_queries[heads, rows] @ key.mT).gather(2, index))

        return self(query, key, value, scale, dropout, bias=bias)


@cache
def _rows_by_distance(bucket_count: int, limit: int, device: torch.device) -> Tensor:
    """The table's row for each distance from `-limit` to `limit`. Longer distances share the rows at its ends."""
    with torch.inference_mode(False):
        distances = torch.arange(-limit, limit + 1)
        middle = bucket_count if bucket_count > 0 else limit
        buckets = make_log_bucket_position(distances, bucket_count, limit).long() if bucket_count > 0 else distances
        return (buckets + middle).clamp(0, 2 * middle - 1).to(device)


class PackedSelfAttention(DisentangledSelfAttention):
    """The stock module, which runs packed when its mask is a `RelativeAttention` and as usual otherwise."""

    _projected: tuple[Any, tuple[Tensor, Tensor]] | None = None

    def forward(self, hidden_states: Tensor, attention_mask: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        if not isinstance(attention := attention_mask, RelativeAttention):
            return super().forward(hidden_states, attention_mask, *args, **kwargs)
        query, key, value = (
            projection(hidden_states[0]).unflatten(1, (self.num_attention_heads, -1))
            for projection in (self.query_proj, self.key_proj, self.value_proj)
        )
        table = self._table(attention.table.to(query.device), attention.used)
        output = attention.mix(query, key, value, table, self.dropout.p if self.training else 0.0)
        if kwargs.get("query_states") is not None:
            output = output[attention.keep.to(output.device)]
        return output.flatten(1)[None], None

    @property
    def _table_projections(self) -> tuple[nn.Linear, nn.Linear]:
        return (self.query_proj, self.key_proj) if self.share_att_key else (self.pos_query_proj, self.pos_key_proj)

    def _project(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.pos_dropout(rows)
        queries, keys = (
            projection(rows).unflatten(1, (self.num_attention_heads, -1)).transpose(0, 1)
            for projection in self._table_projections
        )
        return queries, keys

    def _table(self, table: Tensor, used: slice) -> tuple[Tensor, Tensor]:
        """The `used` rows as queries and keys, [heads, rows, width]. A CPU projects once per set of weights."""
        plain = all(
            type(module) in (nn.Linear, PackedLinear) and module.weight.is_cpu for module in self._table_projections
        )
        if self.training or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not plain:
            return self._project(table[used])
        weights = [weight for module in self._table_projections for weight in (module.weight, module.bias)]
        stamp, cached = (fingerprint(weights), sample([table])), self._projected
        if cached is None or cached[0] != stamp:
            self._projected = cached = stamp, self._project(table)
        queries, keys = cached[1]
        return queries[:, used], keys[:, used]
