"""Qwen3.5 on the packed path. A mask cannot separate branches in a recurrent layer, so its state follows the tree."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus
from transformers import PreTrainedModel
from transformers.activations import ACT2FN
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5RMSNorm, Qwen3_5RMSNormGated
from transformers.utils.import_utils import is_flash_linear_attention_available

from .attention_openjev import Array, Tile, TreeAttention, pad_rows
from .backbones_openjev import AttentionStack, weight_of
from .graphs_openjev import GRAPH_TOKENS
from .inputs_openjev import Forest, Pack
from .kernels_openjev import can_fuse, convolve

CHUNK = 64


class Wave(NamedTuple):
    """Runs of tokens that can go through the recurrence together, since they start from the wave before."""

    sources: Array  # [runs] which of the previous wave's final states each starts from
    continued: int  # the first this many runs have a final state that the next wave needs
    bounds: Array  # [runs + 1] where each run starts among the wave's tokens
    size: int


class Schedule(NamedTuple):
    history: Array  # [convolution width - 1, tokens] each token's predecessors, furthest first, or `tokens` for none
    order: Array  # the tokens of all waves, end to end
    rows: Array  # [tokens] where each token stands in `order`
    waves: list[Wave]
    chunks: Tile | None  # the runs as padded chunks; None where fla takes them as they are


class GatedDeltaStack(AttentionStack):
    """Projections, norms and MLPs run on the packed tokens as they are; only the mixers see the trees."""

    def __init__(self, backbone: PreTrainedModel) -> None:
        super().__init__(backbone)
        self.resumable = False  # Keys and values do not hold the recurrent state.
        for module in self.stack.modules():
            module.__class__ = REPLACEMENTS.get(type(module), type(module))

    @property
    def stack(self) -> PreTrainedModel:
        return getattr(self.backbone.base_model, "language_model", self.backbone.base_model)

    def plan(self, forest: Forest) -> Schedule:
        stops = np.cumsum(forest.lengths)
        tokens = np.arange(count := stops[-1])
        previous = np.append(tokens - 1, count)
        previous[stops - forest.lengths] = [count if parent is None else stops[parent] - 1 for parent in forest.parents]
        history = [tokens]
        while len(history) < self.stack.config.linear_conv_kernel_dim:
            history.insert(0, previous[history[0]])

        fla = self._suits_fla(count)
        runs, waves = _schedule(forest, chunked=not fla)
        padded = None if fla else pad_rows(runs, CHUNK)
        order = np.concatenate(runs) if padded is None else padded.ravel()
        rows = np.empty_like(tokens)
        rows[order] = np.arange(len(order))
        chunks = None if fla else Tile(padded, padded, np.array([len(run) for run in runs]), 0)
        return Schedule(np.stack(history[:-1]), order, rows, waves, chunks)

    def _suits_fla(self, tokens: int) -> bool:
        """Not for a small pass, as a CUDA graph cannot hold fla's kernels, nor for training, as fla refuses its
        backward pass on Hopper GPUs under common releases of Triton."""
        large_and_half = tokens > GRAPH_TOKENS and self.backbone.dtype != torch.float32
        return large_and_half and can_fuse(self.backbone.device) and is_flash_linear_attention_available()

    def arguments(self, pack: Pack) -> dict[str, Any]:
        masks = {"full_attention": None, "linear_attention": None}
        return super().arguments(pack) | {"attention_mask": masks, "tree_recurrence": TreeRecurrence(pack)}


def _schedule(forest: Forest, chunked: bool) -> tuple[list[Array], list[Wave]]:
    """Cut a forest into runs that each start from one recurrent state, and order them in waves.

    Unless `chunked`, a run is a segment. Otherwise it has at most CHUNK tokens: a stretch of one segment, or as many
    whole sibling subtrees as fit, which then share one copy of their parent's state instead of taking one each.
    """
    stops = np.cumsum(forest.lengths).tolist()
    children: dict[int | None, list[int]] = defaultdict(list)
    sizes = list(forest.lengths)
    for index, parent in reversed(list(enumerate(forest.parents))):
        children[parent].append(index)
        if parent is not None:
            sizes[parent] += sizes[index]

    runs: list[Array] = []
    waves = []
    # For each state that the last wave left, what comes next: (segment, first token that has not run).
    frontier = [[(root, stops[root] - forest.lengths[root]) for root in reversed(children[None])]]
    while frontier:
        continued: list[tuple[int, list[int]]] = []
        finished: list[tuple[int, list[int]]] = []
        upcoming = []
        for source, branches in enumerate(frontier):
            for segment, start in branches:
                end = stops[segment] - forest.lengths[segment] + sizes[segment]
                stop = min(start + CHUNK, stops[segment]) if chunked else stops[segment]
                if stop < end and not (chunked and end - start <= CHUNK):
                    continued.append((source, list(range(start, stop))))
                    below = [(child, stops[child] - forest.lengths[child]) for child in reversed(children[segment])]
                    upcoming.append([(segment, stop)] if stop < stops[segment] else below)
                elif chunked and finished and finished[-1][0] == source and len(finished[-1][1]) + end - start <= CHUNK:
                    finished[-1][1].extend(range(start, end))
                else:
                    finished.append((source, list(range(start, end))))
        sources, tokens = zip(*continued, *finished, strict=True)
        bounds = np.cumsum([0, *map(len, tokens)])
        waves.append(Wave(np.array(sources), len(continued), bounds, len(tokens) if chunked else int(bounds[-1])))
        runs += map(np.array, tokens)
        frontier = upcoming
    return runs, waves


class TreeRecurrence:
    """The convolution and the gated delta rule, along the branches of one pass."""

    def __init__(self, pack: Pack) -> None:
        self.tree = pack.tree
        self.schedule: Schedule = pack.extra

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """A causal depthwise convolution of [tokens, channels] by [channels, width]."""
        history = self.schedule.history.to(x.device)
        if self.tree.key_ranges is not None:
            return convolve(x, weight, history)
        padded, taps = pad(x, (0, 0, 0, 1)), weight.T.contiguous().to(x.dtype)
        output = x * taps[-1]
        for earlier, tap in zip(history, taps, strict=False):
            output.addcmul_(padded.index_select(0, earlier), tap)
        return output

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Takes [tokens, heads, width] three times and [tokens, heads] twice; returns the shape of `value`."""
        order = self.schedule.order.to(value.device)
        inputs = [x.index_select(0, order) for x in (query, key, value, log_decay, beta)]
        with torch.autocast(value.device.type, enabled=False):
            output = self._by_segments(*inputs) if self.schedule.chunks is None else self._by_chunks(*inputs)
        return output.index_select(0, self.schedule.rows.to(value.device))

    @cached_property
    def _mask(self) -> Tensor:
        chunks = cast(Tile, self.schedule.chunks)
        return TreeAttention(self.tree._replace(tiles=[chunks])).mask(0, None, torch.float32)

    def _by_chunks(self, *inputs: Tensor) -> Tensor:
        """The chunked delta rule, with "earlier in the chunk" read as "on the path from the root"."""
        query, key, value, log_decay, beta = (
            x.view(-1, CHUNK, x.shape[1], x[0, 0].numel())
            .transpose(1, 2)
            .to(torch.float32, memory_format=torch.contiguous_format)
            for x in inputs
        )  # [chunks, heads, CHUNK, width]
        width = key.shape[-1]  # Keys get length 1, and queries length 1 / sqrt(width).
        query, key = (
            rms_norm(query, [width], eps=1e-6 / width) / width,
            rms_norm(key, [width], eps=1e-6 / width) / width**0.5,
        )
        repeats = value.shape[1] // key.shape[1]
        query, key, similarity, scores = (
            x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2)
            for x in (query, key, key @ key.mT, query @ key.mT)
        )

        mask = self._mask.to(value.device)
        since_start = (log_decay.squeeze(3) @ mask.exp().squeeze(1).mT)[..., None]
        between, from_start = (since_start - since_start.mT + mask).exp(), since_start.exp()
        # What a token writes depends on what its ancestors in the chunk wrote, which is a triangular system.
        unmix = torch.linalg.solve_triangular(
            similarity * between * beta, beta.squeeze(3).diag_embed(), upper=False, unitriangular=True
        )
        parts = (query * from_start, key, value, unmix, scores * between, from_start, between[:, :, -1, :, None])

        outputs, state = [], None
        sizes = [wave.size for wave in self.schedule.waves]
        for wave, *chunks in zip(self.schedule.waves, *(part.split(sizes) for part in parts), strict=True):
            query, key, value, unmix, scores, from_start, to_end = chunks
            if state is None:
                written = unmix @ value
                outputs.append(scores @ written)
            else:
                state = state.index_select(0, wave.sources.to(state.device))
                written = unmix @ torch.addcmul(value, from_start, key @ state, value=-1)
                outputs.append((query @ state).add_(scores @ written))
            going_on = slice(wave.continued)
            update = (key[going_on] * to_end[going_on]).mT @ written[going_on]
            state = update if state is None else update.addcmul_(state[going_on], from_start[going_on, :, -1:])
        return torch.cat([output.transpose(1, 2).to(inputs[2].dtype) for output in outputs]).flatten(0, 1)

    def _by_segments(self, *inputs: Tensor) -> Tensor:
        """fla's kernel, once for each depth of the trees."""
        rule = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        outputs, state = [], None
        sizes = [wave.size for wave in self.schedule.waves]
        for wave, *tokens in zip(self.schedule.waves, *(x[None].split(sizes, 1) for x in inputs), strict=True):
            output, state = rule(
                *tokens,
                initial_state=None if state is None else state.index_select(0, wave.sources.to(state.device)),
                output_final_state=wave.continued > 0,
                use_qk_l2norm_in_kernel=True,
                cu_seqlens=wave.bounds.to(tokens[0].device),
            )
            outputs.append(output[0])
        return torch.cat(outputs)


class PackedGatedDeltaNet(Qwen3_5GatedDeltaNet):
    """The stock mixer, which runs packed when given a `TreeRecurrence` and as usual otherwise."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (recurrence := kwargs.get("tree_recurrence")) is None:
            return super().forward(hidden_states, *args, **kwargs)
        return self._forward_packed(hidden_states[0], recurrence)[None]

    def _forward_packed(self, x: Tensor, recurrence: TreeRecurrence) -> Tensor:
        mixed = ACT2FN[self.activation](recurrence.convolve(self.in_proj_qkv(x), weight_of(self.conv1d)[:, 0]))
        query, key, value = mixed.split([self.key_dim, self.key_dim, self.value_dim], dim=1)
        output = recurrence(
            query.unflatten(1, (self.num_k_heads, -1)),
            key.unflatten(1, (self.num_k_heads, -1)),
            value.unflatten(1, (self.num_v_heads, -1)),
            log_decay=-self.A_log.float().exp() * softplus(self.in_proj_a(x).float() + self.dt_bias),
            beta=self.in_proj_b(x).sigmoid(),
        )
        output = self.norm(output.flatten(0, 1), self.in_proj_z(x).view(-1, self.head_v_dim))
        return self.out_proj(output.view(len(x), -1))


class FusedNorm(Qwen3_5RMSNorm):
    """The stock norms go over their input six times or more, in float32."""

    def forward(self, x: Tensor) -> Tensor:
        normed = rms_norm(x, self.weight.shape, eps=self.eps).to(x.dtype)
        return normed.addcmul(normed, self.weight.to(x.dtype))


class FusedGatedNorm(Qwen3_5RMSNormGated):
    def forward(self, hidden_states: Tensor, gate: Tensor) -> Tensor:
        weight = self.weight.to(hidden_states.dtype)
        return (rms_norm(hidden_states, weight.shape, weight, self.variance_epsilon) * silu(gate)).to(weight.dtype)


REPLACEMENTS = {
    Qwen3_5GatedDeltaNet: PackedGatedDeltaNet,
    Qwen3_5RMSNorm: FusedNorm,
    Qwen3_5RMSNormGated: FusedGatedNorm,
}
