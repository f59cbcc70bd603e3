"""Pairs of requests that differ in one way, for the behaviour checks."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..data import Example
from ..questions_openjev import Content, Question, Request, parse_questions, render
from .outside import NONE_OF_THE_ABOVE, outside_option
from .predictions import cell, place_of

(UNRELATED_QUESTION,) = parse_questions({"unrelated": {"type": "noul", "instructions": "Is a lighthouse mentioned?"}})
UNRELATED_INSTRUCTIONS = {
    "choice": "Which of these has the fewest vowels?",
    "score": "How much is said about lighthouses?",
    "noul": UNRELATED_QUESTION.instructions,
}
IRRELEVANT_TEXT = "The museum's east wing was repainted last spring."
DONORS = 256  # the most questions looked at, for each row, in search of another state


class Ask(NamedTuple):
    """One question of a request, and its right option."""

    request: Request
    position: int
    right: int

    @property
    def question(self) -> Question:
        return self.request.questions[self.position]

    def reworded(self, **changes: Any) -> Ask:
        """This question, changed, and asked alone."""
        return Ask(replace(self.request, questions=(replace(self.question, **changes),)), 0, self.right)


class Probe(NamedTuple):
    """`origins` gives, for each option of `after`, its index in `before`."""

    check: str
    row: int
    before: Ask
    after: Ask
    origins: Sequence[int]


def asks(example: Example) -> list[Ask]:
    return [Ask(example.request, position, right) for position, right in enumerate(example.answers)]


def generated_probes(sample: Mapping[int, Example], chance: random.Random) -> Iterator[Probe]:
    """Every change that needs no help from the user, made to each example of the sample, which is keyed by row."""
    pool = [ask for example in sample.values() for ask in asks(example)]
    for row, example in sample.items():
        request, own = example.request, asks(example)
        unrelated = replace(UNRELATED_QUESTION, id=max((ask.question.id for ask in own), key=len) + "+")
        changed = {
            "question_added": replace(request, questions=(unrelated, *request.questions)),
            "text_appended": replace(request, state=_appended(request.state)),
        }
        if request.state or request.images:
            changed["state_removed"] = replace(request, state="", images=())
        if donor := _other_state(own[0], chance.sample(pool, min(len(pool), DONORS))):
            changed["state_swapped"] = replace(request, state=donor.state, images=donor.images)
        for ask in own:
            if len(same := range(len(ask.question.options))) < 2:
                continue
            for check, other in changed.items():
                position = ask.position + (check == "question_added")
                yield Probe(check, row, ask, Ask(other, position, ask.right), same)
            yield from _question_probes(row, ask.reworded() if len(own) > 1 else ask, own, example, chance)


def paired_probes(examples: Sequence[Example], column: str) -> Iterator[Probe]:
    """Rows that agree in `column`, each against the first: a paraphrase if the labels agree, or a contrast."""
    groups = defaultdict(list)
    for row, example in enumerate(examples):
        if name := cell(example, column):
            groups[name].append(row)
    if not groups:
        raise ValueError(f"no row has a value in the column {column!r}; name the column that marks the pairs")
    for name, (first, *others) in groups.items():
        originals = {ask.question.id: ask for ask in asks(examples[first])}
        if not others:
            raise ValueError(f"{place_of(examples, first)}: no other row has {name!r} in {column!r}; pair or clear it")
        for row in others:
            matches = [(originals[ask.question.id], ask) for ask in asks(examples[row]) if ask.question.id in originals]
            if not matches or any(sorted(a.question.keys) != sorted(b.question.keys) for a, b in matches):
                raise ValueError(
                    f"{place_of(examples, row)} is paired with {place_of(examples, first)}, so the two must share a "
                    "question id, and its options"
                )
            for before, after in matches:
                keys = before.question.keys
                origins = range(len(keys)) if keys == after.question.keys else [*map(keys.index, after.question.keys)]
                check = "paraphrase" if origins[after.right] == before.right else "contrast"
                yield Probe(check, first, before, after, origins)


def _question_probes(row: int, ask: Ask, own: list[Ask], example: Example, chance: random.Random) -> Iterator[Probe]:
    """Changes to one question. It is asked alone both times, so that nothing else can move its answer."""
    question = ask.question
    same = range(len(question.options))
    if question.instructions:
        yield Probe("question_swapped", row, ask, ask.reworded(instructions=_other_instructions(ask, own)), same)
    if question.type != "choice":
        return
    order = chance.sample(same, len(same))
    if order[0] == 0:  # Another option must come first.
        order = [*order[1:], 0]
    permuted = ask.reworded(options=tuple(question.options[index] for index in order))
    yield Probe("options_permuted", row, ask, permuted._replace(right=order.index(ask.right)), order)

    outside = outside_option(question)
    if outside == ask.right or any(len(several) > 1 for several in example.correct or ()):
        return
    if outside is None:
        ask, outside = ask.reworded(options=(*question.options, NONE_OF_THE_ABOVE)), len(question.options)
    kept = [index for index in range(len(ask.question.options)) if index != ask.right]
    without = ask.reworded(options=tuple(ask.question.options[index] for index in kept))
    yield Probe("right_option_removed", row, ask, without._replace(right=kept.index(outside)), kept)


def _appended(state: Content) -> Content:
    if isinstance(state, str):
        return f"{state}\n\n{IRRELEVANT_TEXT}"
    if isinstance(state, Mapping):
        key = "note"
        while key in state:
            key += "_"
        return {**state, key: IRRELEVANT_TEXT}
    return [*state, IRRELEVANT_TEXT]


def _other_state(ask: Ask, pool: Sequence[Ask]) -> Request | None:
    """Another state; if possible, one for which the same question has a different answer."""
    label, fallback = ask.question.options[ask.right].name, None
    for other in pool:
        if other.request is ask.request or (other.request.state == ask.request.state and not ask.request.images):
            continue
        if other.question.id == ask.question.id and other.question.options[other.right].name != label:
            return other.request
        fallback = fallback or other.request
    return fallback


def _other_instructions(ask: Ask, own: Sequence[Ask]) -> Content | None:
    """Those of a question on the same state with the same options and another answer, or else unrelated ones."""
    question = ask.question
    for other in own:
        differs = other.right != ask.right and render(other.question.instructions) != render(question.instructions)
        if differs and other.question.instructions and other.question.options == question.options:
            return other.question.instructions
    return UNRELATED_INSTRUCTIONS[question.type]
