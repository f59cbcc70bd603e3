"""Changes to a choice's options for one visit: a sample of a long list, "none of the above", and a new order."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from ..data.examples import Example
from ..evaluation.outside import NONE_OF_THE_ABOVE, outside_option
from ..questions_openjev import Question

UNIFORM_SHARE = 0.25

Confusion: TypeAlias = tuple[str, str, float]


@dataclass(frozen=True, slots=True)
class Asked:
    """One question as the model is asked it on one visit.

    Args:
        row, number: The example's index in its data set, and the question's in the example.
        sources: Each option's index in the original question, or None for an added one.
        chances: How likely each option was to be sampled; 1 unless the list was cut down.
    """

    example: Example
    row: int
    number: int
    question: Question
    target: Sequence[float]
    sources: Sequence[int | None]
    chances: Sequence[float]

    @classmethod
    def all_of(cls, example: Example, row: int) -> Iterator[Asked]:
        for number, (question, target) in enumerate(zip(example.request.questions, example.targets, strict=True)):
            yield cls(example, row, number, question, target, range(len(target)), [1.0] * len(target))

    @property
    def answer(self) -> int:
        return max(range(len(self.target)), key=self.target.__getitem__)

    def select(self, kept: Sequence[int]) -> Asked:
        return replace(
            self,
            question=replace(self.question, options=tuple(self.question.options[index] for index in kept)),
            target=[self.target[index] for index in kept],
            sources=[self.sources[index] for index in kept],
            chances=[self.chances[index] for index in kept],
        )


@dataclass
class Confusions:
    """A running estimate, for pairs of option names, of how often the model prefers the wrong one of the two."""

    rates: dict[str, float] = field(default_factory=dict)

    UNSEEN = 0.2  # High enough that every pair gets tried.
    STEP = 0.3
    MOST_PAIRS = 100_000

    def rate(self, first: str, second: str) -> float:
        return self.rates.get(_pair(first, second), self.UNSEEN)

    def update(self, seen: Iterable[Confusion]) -> None:
        for first, second, rate in sorted(seen):  # Sorted, so that it does not matter which process saw what.
            old = self.rates.pop(pair := _pair(first, second), rate)
            self.rates[pair] = old + self.STEP * (rate - old)
            if len(self.rates) > self.MOST_PAIRS:
                del self.rates[next(iter(self.rates))]


def _pair(first: str, second: str) -> str:
    return f"{first}\n{second}" if first < second else f"{second}\n{first}"


def confusions_in(asked: Asked, logits: Sequence[float]) -> Iterator[Confusion]:
    """Each wrong option's chance of beating the right one alone, if the options were sampled."""
    if min(asked.chances) < 1:
        names, answer = asked.question.keys, asked.answer
        for index, name in enumerate(names):
            if index != answer:
                yield names[answer], name, (1 + math.tanh((logits[index] - logits[answer]) / 2)) / 2


@dataclass
class Augmentation:
    """
    Args:
        shuffle: Put the options in a new order.
        max_options: Cut longer lists down to the right option and a sample of the others, the confusable ones first.
        none_share: The share of questions that gain "none of the above". Half of them lose their right answer to it.
    """

    shuffle: bool = False
    max_options: int | None = None
    none_share: float = 0.0
    confusions: Confusions = field(default_factory=Confusions)

    def __call__(self, asked: Asked, rng: random.Random) -> Asked:
        if asked.question.type != "choice":  # A score's levels and a noul's sides mean what they do by their places.
            return asked
        if self.max_options and len(asked.target) > self.max_options:
            asked = self.sample(asked, self.max_options, rng)
        if self.shuffle:
            asked = asked.select(rng.sample(range(len(asked.target)), len(asked.target)))
        return add_none(asked, rng) if rng.random() < self.none_share else asked

    def sample(self, asked: Asked, size: int, rng: random.Random) -> Asked:
        """Each option kept stands for 1 / chance like it, in the target here and in the softmax of the loss.

        So the model learns the probabilities of the whole list, however unevenly the sample was drawn.
        """
        names, answer = asked.question.keys, asked.answer
        others = [index for index in range(len(names)) if index != answer]
        rng.shuffle(others)
        rates = [self.confusions.rate(names[answer], names[index]) + asked.target[index] for index in others]
        floor = UNIFORM_SHARE / (1 - UNIFORM_SHARE) * sum(rates) / len(rates) or 1.0
        chances = dict(zip(others, inclusion_chances([rate + floor for rate in rates], size - 1), strict=True))

        kept, reach = [answer], rng.random()
        for index, chance in chances.items():  # Systematic sampling: one draw in each unit of the summed chances.
            if (reach := reach + chance) >= len(kept):
                kept.append(index)
        every = [chances.get(index, 1.0) for index in range(len(names))]
        sampled = replace(asked, chances=every).select(sorted(kept))
        masses = [mass / chance for mass, chance in zip(sampled.target, sampled.chances, strict=True)]
        return replace(sampled, target=[mass / sum(masses) for mass in masses])


def inclusion_chances(weights: Sequence[float], count: int) -> list[float]:
    """Chances in proportion to the weights that sum to `count`, none above 1."""
    rest = sum(weights)
    for weight in sorted(weights, reverse=True):
        if weight * count <= rest or count == 1:
            break
        count, rest = count - 1, rest - weight
    return [min(1.0, weight * count / rest) for weight in weights]


def add_none(asked: Asked, rng: random.Random) -> Asked:
    original = asked.example.request.questions[asked.number]
    if len(asked.target) < 2 or outside_option(original) is not None:  # A second would make two answers right.
        return asked
    # A wrong option goes when the right one stays, or the length of the list would give the answer away.
    wrong = [index for index in range(len(asked.target)) if index != asked.answer]
    gone = asked.answer if rng.random() < 0.5 else rng.choice(wrong)
    rest = asked.select([index for index in range(len(asked.target)) if index != gone])
    return replace(
        rest,
        question=replace(rest.question, options=(*rest.question.options, NONE_OF_THE_ABOVE)),
        target=[*rest.target, asked.target[gone]],
        sources=[*rest.sources, None],
        chances=[*rest.chances, 1.0],
    )
