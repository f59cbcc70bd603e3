"""Requests as trees of token segments, and how they are dealt into passes under a token budget."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .questions_openjev import QuestionType


@dataclass(eq=False, slots=True)
class Segment:
    """A run of tokens that sees itself and its ancestors. Segments compare by identity: a shared one runs once.

    Positions continue from the parent unless `positions` gives them. Token types are 0 unless `types` gives them.
    Tokens in two different `lanes` do not see each other, unless one is in lane 0. `images` fill its image tokens.
    """

    ids: Sequence[int]
    parent: Segment | None = None
    positions: Sequence[int] | None = None
    types: Sequence[int] | None = None
    lanes: Sequence[int] | None = None
    images: Any = None
    offset: int = field(init=False)

    def __post_init__(self) -> None:
        self.offset = self.parent.end if self.parent else 0

    @property
    def end(self) -> int:
        """The number of tokens from the root to the end of this segment."""
        return self.offset + len(self.ids)

    def span(self, start: int = 0, stop: int | None = None) -> Span:
        """The tokens `ids[start:stop]`."""
        return Span(self, *slice(start, stop).indices(len(self.ids))[:2])


class Span(NamedTuple):
    segment: Segment
    start: int
    stop: int


class Label(NamedTuple):
    """A token that stands for an option, if a language model writes it after `prompt`."""

    prompt: Span
    option: int
    token: int


class Reading(NamedTuple):
    """Where the head looks to answer one question. An empty or absent span reads as a zero vector.

    A head may also read `labels`, or all of the `row` that holds the spans. If `joint`, it answers the questions of
    one row together, so they belong in one batch.
    """

    type: QuestionType
    question: Span | None
    options: Sequence[Span | None]
    labels: Sequence[Label] = ()
    row: Segment | None = None
    joint: bool = False

    @property
    def spans(self) -> list[Span]:
        prompts = dict.fromkeys(label.prompt for label in self.labels)
        return [span for span in (self.question, *self.options, *prompts) if span]


class Encoding(NamedTuple):
    """One request, ready to run: a reading for each question, and how many tokens truncation took from each."""

    readings: Sequence[Reading]
    dropped: Sequence[int]

    @property
    def segments(self) -> list[Segment]:
        return list(_missing((span for reading in self.readings for span in reading.spans), {}))

    @property
    def token_count(self) -> int:
        return _size(self.segments)


@dataclass
class Batch:
    """Questions that one call of the model answers, and the segments of each backbone pass that they need.

    There is one pass, unless a single question is larger than the budget.
    """

    readings: list[Reading]
    passes: list[list[Segment]]

    @classmethod
    def of(cls, readings: Iterable[Reading], budget: float = float("inf")) -> Batch:
        readings = list(readings)
        spans = ([span] for reading in readings for span in reading.spans)
        return cls(readings, [segments for _, segments in _fill(spans, budget)])

    def numel(self) -> int:
        """The number of tokens, under the name by which a `Trainer` asks it of a model's main input."""
        return sum(map(_size, self.passes))


def pack(readings: Sequence[Reading], budget: int) -> Iterator[Batch]:
    """Deal questions, in order, into batches of about `budget` tokens."""
    start = 0
    for count, segments in _fill((reading.spans for reading in readings), budget):
        group = list(readings[start : start + count])
        yield Batch(group, [segments]) if count > 1 else Batch.of(group, budget)
        start += count


def _fill(items: Iterable[list[Span]], budget: float) -> Iterator[tuple[int, list[Segment]]]:
    """Fill passes with whole items. Yields each pass's number of items and its segments, parents first."""
    held: dict[Segment, None] = {}
    count = size = 0
    for spans in items:
        new = _missing(spans, held)
        added = _size(new)
        if count and added and size + added > budget:
            alone = _missing(spans, {})
            # A new pass runs the shared ancestors again. That waits until they make up at most half of this one, or
            # a state as long as the budget would be run once for every option.
            if size + added > 2 * (_size(alone) - added):
                yield count, list(held)
                held, new, added, count, size = {}, alone, _size(alone), 0, 0
        held |= new
        count, size = count + 1, size + added
    if count:
        yield count, list(held)


def _missing(spans: Iterable[Span], held: dict[Segment, None]) -> dict[Segment, None]:
    """The segments that `spans` need beyond those `held`, as an ordered set with parents first."""
    found: dict[Segment, None] = {}

    def visit(segment: Segment | None) -> None:
        if segment and segment not in held and segment not in found:
            visit(segment.parent)
            found[segment] = None

    for span in spans:
        visit(span.segment)
    return found


def _size(segments: Iterable[Segment]) -> int:
    return sum(len(segment.ids) for segment in segments)
