"""Seeded draws, and labelled questions in their many forms."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .vocabulary import PHRASES, capital, is_negative, question, sentence, signed, snake

T = TypeVar("T")
SPELLINGS: list[Callable[[str], str]] = [str, str, str, snake, capital]


class Ask(NamedTuple):
    question: dict[str, Any]
    answer: str | int | bool
    target: list[float] | None = None


# A state and its questions. The first question is the one whose answer differs between the sides of a pair.
Scene = tuple[Any, list[Ask]]


class Draw(random.Random):
    """Both sides of a contrast pair replay one seed, so a template must draw equally often on either side."""

    def pick(self, items: Sequence[T]) -> T:
        """Unlike `choice`, this takes one draw however many items there are."""
        return items[int(self.random() * len(items))]

    def say(self, alternatives: str, **slots: Any) -> str:
        return self.pick(alternatives.split("|")).format(**slots)

    def chance(self, probability: float = 0.5) -> bool:
        return self.random() < probability

    def mixed(self, items: Sequence[T]) -> list[T]:
        return self.sample(items, len(items))


def noul(instructions: str, truth: bool, criteria: Mapping[str, str] | None = None) -> Ask:
    return Ask({"type": "noul", "instructions": instructions, **({"criteria": criteria} if criteria else {})}, truth)


def choice(draw: Draw, instructions: str, options: Mapping[str, str | None] | Sequence[str], index: int) -> Ask:
    """Option `index` is right. The options are shuffled, and their names respelled now and then."""
    described = options if isinstance(options, Mapping) else dict.fromkeys(options)
    spell = draw.pick(SPELLINGS) if all(name[0].islower() for name in described) else str
    pairs = [(spell(name), description) for name, description in described.items()]
    return Ask({"type": "choice", "instructions": instructions, "criteria": dict(draw.mixed(pairs))}, pairs[index][0])


def coded(draw: Draw, instructions: str, descriptions: Sequence[str], index: int) -> Ask:
    """A choice that only the descriptions decide, since the names are opaque or misleading."""
    misleading = draw.chance(0.3)
    names = draw.pick(PHRASES["misleading" if misleading else "labels"]).split("|")[: len(descriptions)]
    hint = draw.say(" Go by the descriptions.| The names are arbitrary.|")
    options = dict(zip(draw.mixed(names), map(capital, descriptions), strict=True))
    return choice(draw, instructions + hint * misleading, options, index)


def score(draw: Draw, instructions: str, levels: Sequence[str], index: int, reverse: float = 0.25) -> Ask:
    """The levels run backwards with probability `reverse`, so that their text decides and not their place."""
    if draw.chance(reverse):
        levels, index = levels[::-1], len(levels) - 1 - index
    return Ask({"type": "score", "instructions": instructions, "criteria": list(levels)}, index)


def yes_no(draw: Draw, subject: str, predicate: str, truth: bool, preface: str = "") -> Ask:
    """Whether the subject fits the predicate: as a question, a statement or a denial, and mostly as a noul."""
    form = draw.random()
    frame = draw.say("Is it true that {{}}?|Is it the case that {{}}?|True or false: {{}}.|Decide whether {{}}.")
    if form < 0.25 and not is_negative(predicate) and not re.search("no more than|at most|at least", predicate):
        predicate, truth = signed(predicate, False), not truth
    if form > 0.55 and not is_negative(predicate):
        text = question(subject, predicate)
    elif draw.chance(0.7):
        # A bare statement after a policy would read as one more premise.
        link = draw.say("By this rule, |Under this policy, |It follows that |Verdict to check: ") if preface else ""
        text = sentence(link + subject, predicate)
    else:
        text = frame.format(f"{subject} {predicate}")
    text = f"{preface} {text}".strip()
    if draw.chance(0.12):
        return choice(draw, text, ["no", "yes"] if form > 0.55 else ["false", "true"], int(truth))
    return noul(text, truth)


def three_way(draw: Draw, subject: str, predicate: str, truth: bool | None) -> Ask:
    """Yes, no, or that the state does not settle it, for which `truth` is None."""
    if draw.chance():
        text, names = question(subject, predicate), "yes/no"
    else:
        holds = draw.chance(0.7)
        frame = draw.say("Judge this claim:|Going only by what is given:|Conclusion:|Check the statement.")
        text = f"{frame} {sentence(subject, signed(predicate, holds))}"
        names = draw.say("true/false|supported/contradicted|correct/incorrect|must be true/must be false")
        truth = None if truth is None else truth == holds
    options = [*names.split("/"), draw.say(PHRASES["unknown"])]
    return choice(draw, text, options, [True, False, None].index(truth))
