"""A batch as arrays: what the backbone runs, and where the head then reads."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .attention_openjev import Array, Past, Tiling, Tree, plan_groups, plan_tree
from .packing_openjev import Batch, Reading, Segment, Span
from .questions_openjev import QUESTION_TYPES


class Pack(NamedTuple):
    """One backbone pass: the tokens of its segments end to end, depth first."""

    ids: Array  # [tokens]
    types: Array  # [tokens]
    tree: Tree
    keep: Array  # the tokens whose hidden states the head reads, in order
    extra: Any = None  # whatever more its backbone adapter plans
    past: Past | None = None  # if filled, it stands for the first segment, whose tokens only `tree` then counts

    @property
    def positions(self) -> Array:
        return self.tree.positions[-len(self.ids) :]


class Spans(NamedTuple):
    """Runs of rows in the kept hidden states."""

    rows: Array  # all runs, end to end
    offsets: Array  # [spans] where each run starts in `rows`
    sizes: Array  # [spans]

    def mean(self, hidden: Tensor) -> Tensor:
        """[spans, width], with zeros for an empty span."""
        return embedding_bag(self.rows, hidden, self.offsets, mode="mean")


class Labels(NamedTuple):
    """The label tokens of all questions, end to end."""

    rows: Array  # [labels] the kept hidden state that predicts each
    options: Array  # [labels] the option that it stands for
    tokens: Array  # [labels]


class WholeRows(NamedTuple):
    """For a head that runs on every token of rows that each hold one question."""

    tree: Tree  # lets the tokens of one row see each other
    types: Array  # [tokens] the type of each one's question


class JointRows(NamedTuple):
    """For a head that looks at every token of rows that each hold several questions."""

    ids: Array  # [tokens]
    ends: Array  # [questions] the last token of each one's row
    options_to_row: Tree
    questions_to_row: Tree
    questions_to_questions: Tree


class Reads(NamedTuple):
    """What a head needs beside the hidden states. The options of all questions stand end to end, unpadded."""

    questions: Spans
    options: Spans
    types: Array  # [questions] indices into QUESTION_TYPES
    owners: Array  # [options] the question that each belongs to
    slots: Array  # [options] its index within that question
    siblings: Tree  # lets the options of one question see each other
    width: int  # the most options that a question has
    extra: Any = None  # Labels, WholeRows or JointRows, if the readings ask for them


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


def plan_inputs(
    batch: Batch, plan_extra: Callable[[Forest], Any], causal: bool, tiling: Tiling, pasts: Mapping[int, Past]
) -> Inputs:
    """Lay a batch out as NumPy arrays. `pasts` are by the index of the pass."""
    forests = [Forest.of(segments) for segments in batch.passes]
    segments = [segment for forest in forests for segment in forest.segments]
    bounds = list(accumulate((len(segment.ids) for segment in segments), initial=0))
    starts = dict(zip(segments, bounds, strict=False))  # A segment that several passes run is read from the last.

    questions = _locate([reading.question for reading in batch.readings], starts)
    options = _locate([span for reading in batch.readings for span in reading.options], starts)
    prompts = _array(starts[at.segment] + at.start for reading in batch.readings for at, _, _ in reading.labels)
    kept = np.full(bounds[-1], batch.readings[0].row is not None)
    kept[questions.rows] = kept[options.rows] = kept[prompts] = True
    row_of = np.cumsum(kept) - 1

    packs, start = [], 0
    for index, forest in enumerate(forests):
        stop = start + sum(forest.lengths)
        keep = np.flatnonzero(kept[start:stop])
        packs.append(plan_pack(forest, keep, plan_extra(forest), causal, tiling, pasts.get(index)))
        start = stop

    counts = [len(reading.options) for reading in batch.readings]
    slots = _ramps(np.array(counts))
    reads = Reads(
        questions._replace(rows=row_of[questions.rows]),
        options._replace(rows=row_of[options.rows]),
        types=_array(QUESTION_TYPES.index(reading.type) for reading in batch.readings),
        owners=np.repeat(np.arange(len(counts)), counts),
        slots=slots,
        siblings=plan_tree(counts, [None] * len(counts), slots, causal=False, tiling=tiling),
        width=max(counts),
    )
    if len(prompts):
        reads = reads._replace(extra=_plan_labels(batch.readings, row_of[prompts]))
    elif batch.readings[0].joint:
        reads = reads._replace(extra=_plan_joint_rows(batch.readings, reads, starts, packs, tiling))
    elif batch.readings[0].row:
        reads = reads._replace(extra=_plan_whole_rows(batch.readings, segments, packs, causal, tiling))
    return Inputs(packs, reads)


def _plan_labels(readings: list[Reading], rows: Array) -> Labels:
    firsts = accumulate((len(reading.options) for reading in readings), initial=0)
    options = (
        first + label.option for reading, first in zip(readings, firsts, strict=False) for label in reading.labels
    )
    return Labels(rows, _array(options), _array(label.token for reading in readings for label in reading.labels))


def _plan_whole_rows(
    readings: list[Reading], segments: list[Segment], packs: list[Pack], causal: bool, tiling: Tiling
) -> WholeRows:
    lengths = [len(segment.ids) for segment in segments]
    types = {reading.row: QUESTION_TYPES.index(reading.type) for reading in readings}
    if len(packs) == 1 and not causal:
        tree = packs[0].tree._replace(lanes=None)
    else:
        tree = plan_tree(lengths, [None] * len(lengths), _ramps(np.array(lengths)), causal=False, tiling=tiling)
    return WholeRows(tree, np.repeat([types.get(segment, 0) for segment in segments], lengths))


def _plan_joint_rows(
    readings: list[Reading], reads: Reads, starts: dict[Segment, int], packs: list[Pack], tiling: Tiling
) -> JointRows:
    members: dict[Any, list[int]] = defaultdict(list)
    for index, reading in enumerate(readings):
        members[reading.row].append(index)
    tokens = {row: starts[row] + np.arange(len(row.ids)) for row in members}
    questions = {row: _array(indices) for row, indices in members.items()}
    return JointRows(
        ids=np.concatenate([pack.ids for pack in packs]),
        ends=_array(tokens[reading.row][-1] for reading in readings),
        options_to_row=plan_groups(
            [(np.flatnonzero(np.isin(reads.owners, questions[row])), tokens[row]) for row in members], tiling
        ),
        questions_to_row=plan_groups([(questions[row], tokens[row]) for row in members], tiling),
        questions_to_questions=plan_groups([(questions[row], questions[row]) for row in members], tiling),
    )


def plan_pack(forest: Forest, keep: Array, extra: Any, causal: bool, tiling: Tiling, past: Past | None) -> Pack:
    segments, known = forest.segments, past.tokens if past else 0
    ids = _array(chain.from_iterable(segment.ids for segment in segments))
    positions = _ramps(np.array(forest.lengths), _array(segment.offset for segment in segments))
    types = np.zeros_like(ids)
    for segment, stop in zip(segments, accumulate(forest.lengths), strict=True):
        if segment.positions:
            positions[stop - len(segment.ids) : stop] = segment.positions
        if segment.types:
            types[stop - len(segment.ids) : stop] = segment.types
    lanes = None
    if any(segment.lanes for segment in segments):
        lanes = _array(chain.from_iterable(segment.lanes or [0] * len(segment.ids) for segment in segments))
    tree = plan_tree(forest.lengths, forest.parents, positions, causal, tiling, known, lanes)
    return Pack(ids[known:], types[known:], tree, keep - known, extra, past)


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
