"""The structured world: facts about a record, conditions on them, and the ways to write a record down."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any, NamedTuple

from .asking import Ask, Draw, yes_no
from .vocabulary import PHRASES, Domain, Flag, Number, capital, listed, sentence, signed, snake

# For each wording: whether larger values pass, and whether the limit itself does.
COMPARISONS = {
    "more than": (True, False),
    "over": (True, False),
    "at least": (True, True),
    "less than": (False, False),
    "under": (False, False),
    "at most": (False, True),
    "no more than": (False, True),
}
DATE_FORMATS = ("{0:%Y-%m-%d}", "{0.day} {0:%B %Y}", "{0:%B} {0.day}, {0.year}", "{0.day} {0:%b %Y}")


class Fact(NamedTuple):
    label: str
    value: Any
    predicate: str


class Condition(NamedTuple):
    """A predicate, with one fact that meets it and one that does not."""

    predicate: str
    met: Fact
    unmet: Fact

    def fact(self, holds: bool) -> Fact:
        return self.met if holds else self.unmet


def flag_fact(draw: Draw, flag: Flag, holds: bool) -> Fact:
    reworded = flag.synonym if holds else flag.opposite
    return Fact(flag.predicate, holds, draw.pick([signed(flag.predicate, holds), reworded]))


def number_fact(number: Number, value: int) -> Fact:
    return Fact(number.label, value, number.predicate.format(f"{value:,}"))


def bounded(number: Number, comparison: str, limit: int) -> str:
    """The predicate with a bound for its amount: "costs at least $40"."""
    return re.sub(r"\$?\{\}", rf"{comparison} \g<0>", number.predicate).format(f"{limit:,}")


def round_limits(draw: Draw, number: Number, count: int) -> list[int]:
    """Rising round amounts, with room for a value between any two and at both ends."""
    span = number.most - number.least
    step = next(step for step in (1000, 500, 100, 50, 10, 5, 2) if span >= 8 * step or step == 2)
    first = (number.least // step + 1) * step
    return sorted(draw.sample(range(first, number.most, step), count))


def any_day(draw: Draw) -> date:
    return date(2019, 1, 1) + timedelta(draw.randrange(3000))


def flag_condition(draw: Draw, flag: Flag, holds: bool = True) -> Condition:
    return Condition(signed(flag.predicate, holds), flag_fact(draw, flag, holds), flag_fact(draw, flag, not holds))


def number_condition(draw: Draw, number: Number) -> Condition:
    comparison = draw.pick(list(COMPARISONS))
    upwards, inclusive = COMPARISONS[comparison]
    [limit] = round_limits(draw, number, 1)
    low, high = draw.randint(number.least, limit - 1), draw.randint(limit + 1, number.most)
    values = [high, low] if upwards else [low, high]
    if draw.chance(0.15):
        values[0 if inclusive else 1] = limit
    return Condition(bounded(number, comparison, limit), *(number_fact(number, value) for value in values))


def kind_facts(draw: Draw, domain: Domain) -> list[Fact]:
    label, predicate, values = domain.kind
    return [Fact(label, value, predicate.format(value)) for value in draw.mixed(values)]


def kind_condition(draw: Draw, domain: Domain) -> Condition:
    met, unmet, other, *_ = kind_facts(draw, domain)
    allowed = draw.mixed([met.value, other.value]) if draw.chance(0.4) else [met.value]
    return Condition(domain.kind.predicate.format(listed(allowed, "or")), met, unmet)


def date_fact(domain: Domain, day: date, style: str) -> Fact:
    return Fact(f"date {domain.event}", style.format(day), f"was {domain.event} on {style.format(day)}")


def date_condition(draw: Draw, domain: Domain) -> Condition:
    limit, style, reach = any_day(draw), draw.pick(DATE_FORMATS), draw.pick([10, 60, 500])
    word, sign = draw.pick([("before", -1), ("after", 1)])
    days = [limit + timedelta(way * draw.randint(1, reach)) for way in (sign, -sign)]
    shown = style if draw.chance(0.7) else draw.pick(DATE_FORMATS)
    predicate = f"was {domain.event} {word} {shown.format(limit)}"
    return Condition(predicate, *(date_fact(domain, day, style) for day in days))


def conditions(draw: Draw, domain: Domain) -> list[Condition]:
    """One condition on each of the domain's fields, in any order."""
    flags = [flag_condition(draw, flag, draw.chance(0.75)) for flag in domain.flags]
    numbers = [number_condition(draw, number) for number in domain.numbers]
    return draw.mixed([*flags, *numbers, kind_condition(draw, domain), date_condition(draw, domain)])


def others(draw: Draw, domain: Domain, *used: str) -> list[Condition]:
    """Conditions on the fields whose labels are not `used`."""
    return [condition for condition in conditions(draw, domain) if condition.met.label not in used]


def names(draw: Draw, domain: Domain, count: int) -> list[str]:
    """Distinct subjects, such as "Priya" or "parcel K48"."""
    if domain.person:
        return draw.sample(PHRASES["people"].split("|"), count)
    prefix = draw.say("|#|A|K|R|T-")
    return [f"{domain.noun} {prefix}{number}" for number in draw.sample(range(10, 400), count)]


def prose(draw: Draw, domain: Domain, predicates: Sequence[str], subject: str) -> str:
    pronoun = draw.say("she|he") if domain.person and subject == domain.the else subject if domain.person else "it"
    sentences, rest = [], list(predicates)
    while rest:
        size = draw.randint(1, 2)
        sentences.append(sentence(subject, listed(rest[:size])))
        subject, rest = pronoun, rest[size:]
    return " ".join(sentences)


def write(draw: Draw, domain: Domain, facts: Sequence[Fact], policy: str = "") -> Any:
    """A record as prose, as lines of a form or as JSON, with the policy before or after it."""
    facts, form, heading = draw.mixed(facts), draw.random(), draw.say("policy|rule|guidance|terms")
    if form < 0.3:
        record = {snake(fact.label): fact.value for fact in facts}
        if policy:
            return dict(draw.mixed([(heading, policy), (domain.noun, record)]))
        return draw.pick([record, {domain.noun: record}])
    if form < 0.42:
        values = [("no", "yes")[fact.value] if isinstance(fact.value, bool) else fact.value for fact in facts]
        lines = [f"{capital(fact.label)}: {value}" for fact, value in zip(facts, values, strict=True)]
        text = "\n".join([f"{capital(domain.noun)} details", *lines])
    else:
        text = prose(draw, domain, [fact.predicate for fact in facts], domain.the)
    return "\n".join(draw.mixed([f"{capital(heading)}: {policy}", text])) if policy else text


def scene(
    draw: Draw, domain: Domain, facts: Sequence[Fact], asks: Sequence[Ask], policy: str = ""
) -> tuple[Any, list[Ask]]:
    """The record with one or two more facts, which distract from `asks` and carry questions of their own."""
    facts, asks = list(facts), list(asks)
    for condition in others(draw, domain, *(fact.label for fact in facts))[: draw.randint(1, 2)]:
        holds = draw.chance()
        facts.append(condition.fact(holds))
        if draw.chance(0.7):
            asks.append(yes_no(draw, domain.the, condition.predicate, holds))
    return write(draw, domain, facts, policy), asks
