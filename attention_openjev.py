"""Attention over packed trees, computed tile by tile so that its cost follows the trees and not the pack."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from enum import Enum, auto
from functools import partial
from itertools import count, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from .kernels_openjev import QUERY_BLOCK, attend, can_fuse

# An int64 NumPy array while a pass is planned, and a tensor once it has moved to the model's device.
Array: TypeAlias = Any

MIN_TILE = 64  # Smaller tiles cost more in calls than they save in masked work.
MAX_TILE = 512  # Bounds the memory of a tile's scores.
MAX_GROUP_PAIRS = 2**23
CACHED_SCORES = 2**20  # A CPU biases a large tile a few heads at a time, so that the scores stay in its cache.
RECOMPUTED_KEYS = 1024  # Past this, keeping the biased scores of every layer for the backward pass takes gigabytes.
GPU_DENSE_TOKENS = 1024  # Up to here a GPU is bound by kernel launches, and one dense tile has the fewest.
# cuDNN's attention is left out: it plans for every new shape, and nearly every tile has one.
GPU_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Tiling(Enum):
    EXACT = auto()  # one call for each block, with no padding: best on a CPU
    STACKED = auto()  # few calls on padded stacks of blocks: for training on a GPU
    FUSED = auto()  # no tiles, but one kernel that walks the trees itself

    @classmethod
    def best(cls, device: torch.device, training: bool) -> Tiling:
        if device.type == "cpu":
            return cls.EXACT
        return cls.FUSED if can_fuse(device) and not training else cls.STACKED


class Tile(NamedTuple):
    """A stack of blocks of equal shape, each some neighbouring queries and every key that they may see."""

    queries: Array  # [blocks, rows] token indices
    keys: Array  # [blocks, columns] token indices
    key_counts: Array  # [blocks] how many of the columns are not padding
    reach: int  # no two positions in a block are further apart


class Tree(NamedTuple):
    """Who sees whom among tokens in depth-first order: token `i` sees `j` if `first[j] <= i < last[j]`."""

    first: Array  # [tokens]
    last: Array  # [tokens]
    positions: Array  # [tokens]
    tiles: list[Tile]
    reach: int  # no token sees a position that is further away
    keys: Array | None = None  # the keys of all tiles, end to end; None if that is every token in order
    queries: Array | None = None  # the same for queries
    rows: Array | None = None  # [tokens] where each token stands in `queries`
    key_ranges: Array | None = None  # [blocks, 2] in place of tiles: the keys that each block of queries may see
    lanes: Array | None = None  # [tokens] two different lanes are hidden from each other, unless one is 0


class Past:
    """The keys and values of a root segment, layer by layer. One pass fills it, and later ones go on from it."""

    def __init__(self) -> None:
        self.layers: list[tuple[Tensor, Tensor]] = []

    def join(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer == len(self.layers):
            self.layers.append((key.clone(), value.clone()))  # They may be views of something larger.
            return key, value
        past_key, past_value = self.layers[layer]
        return torch.cat([past_key, key]), torch.cat([past_value, value])

    @property
    def tokens(self) -> int:
        return len(self.layers[0][0]) if self.layers else 0

    @property
    def nbytes(self) -> int:
        return sum(key.nbytes + value.nbytes for key, value in self.layers)


def plan_tree(
    lengths: Sequence[int],
    parents: Sequence[int | None],
    positions: Array,
    causal: bool,
    tiling: Tiling,
    known: int = 0,
    lanes: Array | None = None,
) -> Tree:
    """Plan attention over segments of `lengths` tokens in depth-first order, given the index of each one's parent.

    The first `known` tokens come from a `Past`, so they are keys and not queries. That needs exact tiling.
    """
    stops = np.cumsum(lengths)
    subtree_stops = stops.tolist()
    for index in reversed(range(len(parents))):
        if (parent := parents[index]) is not None:
            subtree_stops[parent] = max(subtree_stops[parent], subtree_stops[index])
    tokens = np.arange(len(positions))
    first = tokens if causal else np.repeat(stops - lengths, lengths)
    last = np.repeat(subtree_stops, lengths)

    if tiling is Tiling.FUSED:
        starts = tokens[::QUERY_BLOCK]
        ends = np.minimum(starts + QUERY_BLOCK, len(tokens))
        # `last` peaks at each root, so the first token whose running peak passes a query is that query's root.
        roots = np.searchsorted(np.maximum.accumulate(last), starts, side="right")
        key_ranges = np.stack([roots, ends if causal else stops[np.searchsorted(stops, ends)]], axis=1)
        reach = 2 ** int(positions.max() | 15).bit_length() - 1  # Rounded up, so that similar passes share a graph.
        return Tree(first, last, positions, [], reach, key_ranges=key_ranges, lanes=lanes)

    if len(tokens) <= (MIN_TILE if tiling is Tiling.EXACT else GPU_DENSE_TOKENS):
        reach = max(len(tokens) - 1, int(positions.max()))
        whole = Tile(tokens[None, known:], tokens[None], np.array([len(tokens)]), reach)
        return Tree(first, last, positions, [whole], reach, lanes=lanes)

    blocks = []
    for start, stop, root in _query_ranges(lengths, parents, lanes):
        if (start := max(start, known)) < stop:
            end = stops[np.searchsorted(stops, stop)]
            seen = (first[root:end] < stop) & (last[root:end] > start)
            if lanes is not None and lanes[start:stop].all():
                seen &= np.isin(lanes[root:end], [0, *np.unique(lanes[start:stop])])
            blocks.append((tokens[start:stop], root + np.flatnonzero(seen)))
    tree = _tile(blocks, first, last, positions, tiling)._replace(lanes=lanes)
    if tiling is Tiling.STACKED:
        return tree
    in_order = sum(len(keys) for _, keys in blocks) == len(tokens)
    return tree._replace(keys=None if in_order else tree.keys, queries=None, rows=None)


def plan_groups(groups: list[tuple[Array, Array]], tiling: Tiling) -> Tree:
    """Plan attention from one tensor to another. Each query is in one (queries, keys) group, and sees all its keys."""
    zeros = np.zeros(max(keys.max() for _, keys in groups) + 1, dtype=np.int64)
    return _tile(groups, zeros, zeros + sum(len(queries) for queries, _ in groups), zeros, tiling)


def _tile(blocks: list[tuple[Array, Array]], first: Array, last: Array, positions: Array, tiling: Tiling) -> Tree:
    tiles = (
        [_stack([block], positions) for block in blocks]
        if tiling is Tiling.EXACT
        else _stack_by_shape(blocks, positions)
    )
    keys = np.concatenate([tile.keys.ravel() for tile in tiles])
    queries = np.concatenate([tile.queries.ravel() for tile in tiles])
    rows = np.empty(queries.max() + 1, dtype=np.int64)
    rows[queries] = np.arange(len(queries))
    return Tree(first, last, positions, tiles, max(tile.reach for tile in tiles), keys, queries, rows)


def _query_ranges(
    lengths: Sequence[int], parents: Sequence[int | None], lanes: Array | None
) -> list[tuple[int, int, int]]:
    """Cut tokens into (start, stop, start of the first tree touched), at segment boundaries where possible."""
    ranges: list[tuple[int, int, int]] = []
    inherited: list[int] = []
    start = root = 0
    for length, parent in zip(lengths, parents, strict=True):
        inherited.append(0 if parent is None else inherited[parent] + lengths[parent])
        root, stop = start if parent is None else root, start + length
        # Every block gathers its ancestors' keys again, so blocks under a long state are worth making longer.
        if ranges and stop - ranges[-1][0] <= min(max(MIN_TILE, inherited[-1]), MAX_TILE):
            ranges[-1] = (ranges[-1][0], stop, ranges[-1][2])
        else:
            ranges += [(low, high, root) for low, high in _cut(start, stop, lanes)]
        start = stop
    return ranges


def _cut(start: int, stop: int, lanes: Array | None) -> Iterator[tuple[int, int]]:
    """Cut a segment into tiles' rows. Long lanes get their own, since those need no key of another lane."""
    bounds = [start, stop]
    if lanes is not None and stop - start > MAX_TILE:
        changes = start + 1 + np.flatnonzero(np.diff(lanes[start:stop]))
        if len(changes) * MIN_TILE < stop - start:
            bounds[1:1] = changes.tolist()
    for first, last in pairwise(bounds):
        yield from pairwise([*range(first, last, MAX_TILE), last])


def _stack_by_shape(blocks: list[tuple[Array, Array]], positions: Array) -> list[Tile]:
    """Stack blocks whose sides round up to the same powers of two, since a GPU wants few, large calls."""
    groups = defaultdict(list)
    for block in blocks:
        groups[tuple((max(MIN_TILE, len(side)) - 1).bit_length() for side in block)].append(block)
    tiles = []
    for (row_bits, column_bits), group in groups.items():
        step = max(1, MAX_GROUP_PAIRS >> (row_bits + column_bits))
        tiles += [_stack(group[low : low + step], positions, multiple=16) for low in range(0, len(group), step)]
    return tiles


def _stack(blocks: list[tuple[Array, Array]], positions: Array, multiple: int = 1) -> Tile:
    queries, keys = (pad_rows(side, multiple) for side in zip(*blocks, strict=True))
    reach = int(np.ptp(positions[keys], axis=1).max())
    return Tile(queries, keys, np.array([len(block_keys) for _, block_keys in blocks]), reach)


def pad_rows(rows: Sequence[Array], multiple: int = 1) -> Array:
    """Stack rows of indices, each padded with copies of its last."""
    lengths = np.array([len(row) for row in rows])
    columns = np.arange(-(-lengths.max() // multiple) * multiple)
    starts = np.cumsum(lengths) - lengths
    return np.concatenate(rows)[starts[:, None] + np.minimum(columns, lengths[:, None] - 1)]


class TreeAttention:
    """Attention under a `Tree` that is on the device. One instance serves all layers of a pass, and keeps the masks."""

    def __init__(self, tree: Tree, past: Past | None = None) -> None:
        self.tree, self.past = tree, past
        self._layers = count()
        self._masks: dict[tuple[int, int | None, torch.dtype], Tensor] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None = None,
        dropout: float = 0.0,
        window: int | None = None,
        bias: Callable[[int, slice, Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Takes and returns [tokens, heads, width]; keys and values may have fewer heads.

        With a `window`, a token sees only positions nearer than that. `bias(tile index, heads, queries, keys)` gives
        what to add to that tile's scores before they are scaled, [blocks, heads, rows, columns].
        """
        tree, scale = self.tree, scale or query.shape[2] ** -0.5
        if tree.key_ranges is not None:
            return attend(query, key, value, tree, scale, window, None)
        if self.past:
            key, value = self.past.join(next(self._layers), key, value)
        queries = _deal(query, tree.queries, [tile.queries for tile in tree.tiles])
        keys, values = (_deal(x, tree.keys, [tile.keys for tile in tree.tiles]) for x in (key, value))
        outputs = []
        for index, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
            if (repeats := q.shape[1] // k.shape[1]) > 1:  # The fused kernels that take a mask do not share heads.
                k, v = (x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in (k, v))
            mask = self.mask(index, window, q.dtype).to(q.device)
            if bias:
                output = _attend_with_bias(q, k, v, mask, dropout, scale, partial(bias, index))
            else:
                output = _attend(q, k, v, mask, dropout, scale)
            outputs.append(output.flatten(0, 1))
        return _select(_join(outputs, 0), tree.rows)

    def distances(self, tile: Tile) -> Tensor:
        """Query position minus key position, [blocks, 1, rows, columns]."""
        return self.tree.positions[tile.queries][:, None, :, None] - self.tree.positions[tile.keys][:, None, None]

    def mask(self, index: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """A tile's additive mask, [blocks, 1, rows, columns]. Every token sees itself, so no row is empty."""
        if (index, window, dtype) not in self._masks:
            tile = self.tree.tiles[index]
            queries, keys = tile.queries[:, None, :, None], tile.keys[:, None, None]
            real = torch.arange(keys.shape[-1], device=keys.device) < tile.key_counts[:, None, None, None]
            seen = (self.tree.first[keys] <= queries) & (queries < self.tree.last[keys]) & real
            if (lanes := self.tree.lanes) is not None:
                seen &= (lanes[queries] == lanes[keys]) | (lanes[queries] == 0) | (lanes[keys] == 0)
            if window is not None and window <= tile.reach:
                seen &= self.distances(tile).abs() < window
            self._masks[index, window, dtype] = torch.where(seen, 0.0, -torch.inf).to(dtype)
        return self._masks[index, window, dtype]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float, scale: float) -> Tensor:
    """From [blocks, heads, tokens, width] to [blocks, tokens, heads, width]."""
    with sdpa_kernel(GPU_BACKENDS) if query.is_cuda else nullcontext():
        return scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale).transpose(1, 2)


def _attend_with_bias(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float, scale: float, bias: Callable[..., Tensor]
) -> Tensor:
    """A bias is as large as the scores, which fused attention never holds. So it is made in parts, and not kept."""

    def run(heads: slice, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _attend(q, k, v, mask.add(bias(heads, q, k), alpha=scale), dropout, scale)

    recompute = torch.is_grad_enabled() and key.shape[2] > RECOMPUTED_KEYS
    run_part = partial(checkpoint, run, use_reentrant=False) if recompute else run
    step = max(1, CACHED_SCORES // mask.numel()) if query.is_cpu else query.shape[1]
    if step >= query.shape[1]:
        return run_part(slice(None), query, key, value)
    parts = enumerate(zip(*(x.split(step, 1) for x in (query, key, value)), strict=True))
    return _join([run_part(slice(number * step, (number + 1) * step), *part) for number, part in parts], 2)


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def _select(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else x.index_select(0, index.to(x.device))


def _deal(x: Tensor, index: Tensor | None, shapes: list[Tensor]) -> list[Tensor]:
    """Each tile's [blocks, heads, tokens, width]. One gather serves all, which keeps the backward pass linear too."""
    x = _select(x, index)
    parts = x.split_with_sizes([shape.numel() for shape in shapes]) if len(shapes) > 1 else [x]
    return [part.view(*shape.shape, *x.shape[1:]).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]
