"""Decisive sentences among many that do not matter."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .asking import Ask, Draw, Scene, yes_no
from .records import conditions, flag_condition, kind_condition, names
from .vocabulary import PHRASES, Domain, sentence

HAYSTACK_WORDS = (0, 0, 0, 40, 40, 100, 100, 100, 200, 200, 300, 300, 500, 500, 900, 1500)


def count_words(text: str) -> int:
    return len(text.split())


def filler(
    draw: Draw, domain: Domain, strangers: Sequence[str], length: int, measure: Callable[[str], int] = count_words
) -> list[str]:
    """Office news, and facts about `strangers` that never state a field twice, until `length` is reached."""
    unused = draw.mixed([(who, test) for who in strangers for test in conditions(draw, domain)])
    lines = []
    while length > 0:
        if unused and draw.chance(0.4):
            who, test = unused.pop()
            lines.append(sentence(who, test.fact(draw.chance()).predicate))
        else:
            ending = draw.say(PHRASES["filler"]["endings"], name=draw.say("the director|a visitor|the caretaker"))
            lines.append(sentence(draw.say(PHRASES["filler"]["subjects"]), ending))
        length -= measure(lines[-1])
    return lines


def needles(draw: Draw, domain: Domain, side: bool) -> Scene:
    """Four facts anywhere in 100 to 1,500 words, mostly towards the short end, since tokens are dear."""
    subject, *strangers = names(draw, domain, 12)
    lines, asks = filler(draw, domain, strangers, draw.pick([100, 100, 100, 200, 200, 200, 400, 400, 800, 1500])), []
    for test, holds in zip(conditions(draw, domain), [side, *(draw.chance() for _ in range(3))], strict=False):
        lines.insert(draw.randint(0, len(lines)), sentence(subject, test.fact(holds).predicate))
        asks.append(yes_no(draw, subject, test.predicate, holds))
    return " ".join(lines), asks


def several_needles(draw: Draw, domain: Domain, side: bool) -> Scene:
    """Twelve facts about three subjects. Many questions share the cost of a state, which can so be longer."""
    everyone = names(draw, domain, 20)
    lines, asks = filler(draw, domain, everyone[3:], draw.pick(HAYSTACK_WORDS)), list[Ask]()
    for subject in everyone[:3]:
        tests = [flag_condition(draw, flag) for flag in draw.sample(domain.flags, 3)]
        for test in [*tests, kind_condition(draw, domain)]:
            holds = draw.chance() if asks else side
            lines.insert(draw.randint(0, len(lines)), sentence(subject, test.fact(holds).predicate))
            asks.append(yes_no(draw, subject, test.predicate, holds))
    return " ".join(lines), asks
