"""A batch as arrays: what the backbone runs, and where the head then reads."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .attention_openjev import Array, Tree, plan_tree
from .packing_openjev import Batch, Segment, Span
from .questions_openjev import QUESTION_TYPES


class Pack(NamedTuple):
    """One backbone pass: the tokens of its segments end to end, depth first."""

    ids: Array  # [tokens]
    types: Array  # [tokens]
    tree: Tree
    keep: Array  # the tokens whose hidden states the head reads, in order
    extra: Any = None  # whatever more its backbone adapter plans


class Spans(NamedTuple):
    """Runs of rows in the kept hidden states."""

    rows: Array  # all runs, end to end
    offsets: Array  # [spans] where each run starts in `rows`
    sizes: Array  # [spans]

    def mean(self, hidden: Tensor) -> Tensor:
        """[spans, width], with zeros for an empty span."""
        return embedding_bag(self.rows, hidden, self.offsets, mode="mean")


class Reads(NamedTuple):
    """What a head needs beside the hidden states. The options of all questions stand end to end, unpadded."""

    questions: Spans
    options: Spans
    types: Array  # [questions] indices into QUESTION_TYPES
    owners: Array  # [options] the question that each belongs to
    slots: Array  # [options] its index within that question
    siblings: Tree  # lets the options of one question see each other
    width: int  # the most options that a question has


class Inputs(NamedTuple):
    packs: list[Pack]
    reads: Reads


class Forest(NamedTuple):
    """The segments of a pass in depth-first order, with each one's length and its parent's index."""

    segments: list[Segment]
    lengths: list[int]
    parents: list[int | None]

    @classmethod
    def of(cls, segments: Iterable[Segment]) -> Forest:
        children: dict[Segment | None, list[Segment]] = defaultdict(list)
        for segment in segments:
            children[segment.parent].append(segment)
        order: dict[Segment, int] = {}
        stack = children[None][::-1]
        while stack:
            order[segment := stack.pop()] = len(order)
            stack += children.get(segment, [])[::-1]
        return cls(list(order), [len(s.ids) for s in order], [order[s.parent] if s.parent else None for s in order])


def plan_inputs(batch: Batch, plan_extra: Callable[[Forest], Any], causal: bool, gpu: bool) -> Inputs:
    """Lay a batch out as NumPy arrays."""
    forests = [Forest.of(segments) for segments in batch.passes]
    segments = [segment for forest in forests for segment in forest.segments]
    bounds = list(accumulate((len(segment.ids) for segment in segments), initial=0))
    starts = dict(zip(segments, bounds, strict=False))  # A segment that several passes run is read from the last.

    questions = _locate([reading.question for reading in batch.readings], starts)
    options = _locate([span for reading in batch.readings for span in reading.options], starts)
    kept = np.zeros(bounds[-1], dtype=bool)
    kept[questions.rows] = kept[options.rows] = True
    row_of = np.cumsum(kept) - 1

    packs, start = [], 0
    for forest in forests:
        stop = start + sum(forest.lengths)
        packs.append(_plan_pack(forest, np.flatnonzero(kept[start:stop]), plan_extra(forest), causal, gpu))
        start = stop

    counts = [len(reading.options) for reading in batch.readings]
    slots = _ramps(np.array(counts))
    reads = Reads(
        questions._replace(rows=row_of[questions.rows]),
        options._replace(rows=row_of[options.rows]),
        types=_array(QUESTION_TYPES.index(reading.type) for reading in batch.readings),
        owners=np.repeat(np.arange(len(counts)), counts),
        slots=slots,
        siblings=plan_tree(counts, [None] * len(counts), slots, causal=False, gpu=gpu),
        width=max(counts),
    )
    return Inputs(packs, reads)


def _plan_pack(forest: Forest, keep: Array, extra: Any, causal: bool, gpu: bool) -> Pack:
    segments = forest.segments
    ids = _array(chain.from_iterable(segment.ids for segment in segments))
    positions = _ramps(np.array(forest.lengths), _array(segment.offset for segment in segments))
    types = np.zeros_like(ids)
    for segment, stop in zip(segments, accumulate(forest.lengths), strict=True):
        if segment.positions:
            positions[stop - len(segment.ids) : stop] = segment.positions
        if segment.types:
            types[stop - len(segment.ids) : stop] = segment.types
    return Pack(ids, types, plan_tree(forest.lengths, forest.parents, positions, causal, gpu), keep, extra)


def _locate(spans: Sequence[Span | None], starts: dict[Segment, int]) -> Spans:
    firsts = _array(starts[span.segment] + span.start if span else 0 for span in spans)
    sizes = _array(span.stop - span.start if span else 0 for span in spans)
    return Spans(_ramps(sizes, firsts), np.cumsum(sizes) - sizes, sizes)


def _ramps(sizes: Array, firsts: Array = 0) -> Array:
    """`range(first, first + size)` for each pair, end to end."""
    return np.arange(sizes.sum()) + np.repeat(firsts - (np.cumsum(sizes) - sizes), sizes)


def _array(values: Iterable[int]) -> Array:
    return np.fromiter(values, dtype=np.int64)


def flatten(plan: Any) -> tuple[Tensor, Any]:
    """All arrays of a nested plan as one tensor, so that one copy moves it, and the hashable outline of the rest."""
    arrays: list[Array] = []

    def outline(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            arrays.append(item.ravel())
            return np.ndarray, item.shape
        if isinstance(item, list | tuple):
            return type(item), tuple(map(outline, item))
        return None, item

    shape = outline(plan)
    return torch.from_numpy(np.concatenate(arrays, dtype=np.int64)), shape


def unflatten(flat: Tensor, outline: Any) -> Any:
    """The plan again, its arrays now views of `flat`."""
    used = 0

    def build(kind: Any, content: Any) -> Any:
        nonlocal used
        if kind is np.ndarray:
            start, used = used, used + math.prod(content)
            return flat[start:used].view(content)
        if kind is None:
            return content
        items = [build(*item) for item in content]
        return kind(items) if kind in (list, tuple) else kind(*items)

    return build(*outline)
