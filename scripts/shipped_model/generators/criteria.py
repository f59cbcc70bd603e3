"""Questions whose meaning lies in their criteria: coded options, noul criteria and rubric levels."""

from __future__ import annotations

from itertools import pairwise

from .asking import Draw, Scene, choice, coded, noul, score
from .records import bounded, conditions, kind_facts, number_fact, round_limits, scene
from .vocabulary import PHRASES, Domain, capital, listed, sentence, signed

SORT = "Classify {the}.|Which group does {the} belong in?|Pick the label that fits.|Where should {the} be filed?"
RATE = "Rate {the}.|Which level describes {the}?|Score {the} on this rubric.|Place {the} on the scale."


def coded_options(draw: Draw, domain: Domain, side: bool) -> Scene:
    """Exactly one description fits, which may be the one that stands for all other cases."""
    tests = conditions(draw, domain)[: draw.randint(2, 3)]
    descriptions = [f"{domain.the} {test.predicate}" for test in tests]
    descriptions.append(draw.say("none of the other options fits|anything else|no other description applies"))
    facts = [tests[0].fact(side), *(test.unmet for test in tests[1:])]
    index = 0 if side else -1
    if draw.chance(1 - 2 / len(descriptions)):  # Keeps the outside option from being right too often.
        kinds = kind_facts(draw, domain)[: len(tests)]
        descriptions[:-1] = [f"{domain.the} {kind.predicate}" for kind in kinds]
        facts, index = [kinds[side]], int(side)
    return scene(draw, domain, facts, [coded(draw, draw.say(SORT, the=domain.the), descriptions, index)])


def outside_option(draw: Draw, domain: Domain, side: bool) -> Scene:
    kinds, count = kind_facts(draw, domain), draw.randint(2, 4)
    index = draw.sample(range(count + 1), 2)[side]
    options = [*(kind.value for kind in kinds[:count]), draw.say(PHRASES["outside"])]
    instructions = draw.say("Select the {label}.|Which {label} is given?|{label}", label=domain.kind.label)
    return scene(draw, domain, [kinds[index]], [choice(draw, instructions, options, index)])


def noul_criteria(draw: Draw, domain: Domain, side: bool) -> Scene:
    """The instructions name a made-up class, and one side's criterion defines it."""
    test, defined = conditions(draw, domain)[0], draw.pick(["true", "true", "false"])
    criteria = {defined: sentence(domain.the, test.predicate)}
    if draw.chance(0.6):
        criteria["false" if defined == "true" else "true"] = draw.say("Any other case.|Otherwise.|Anything else.")
    term = draw.say("in scope|a special case|in group B|standard|notable|a match|on track|tier one")
    frames = "Is {the} {term}?|Does {the} count as {term}?|{the} is {term}.|Apply the criteria."
    ask = noul(capital(draw.say(frames, the=domain.the, term=term)), side == (defined == "true"), criteria)
    return scene(draw, domain, [test.fact(side)], [ask])


def bands(draw: Draw, domain: Domain, side: bool) -> Scene:
    number = draw.pick(domain.numbers)
    limits = round_limits(draw, number, draw.randint(2, 4))
    ranges = list(pairwise([number.least, *limits, number.most + 1]))
    values = [draw.randrange(low, high) for low, high in ranges]
    index = draw.sample(range(len(ranges)), 2)[side]
    if draw.chance():
        levels = [f"under {limits[0]:,}", *(f"{low:,} to {high - 1:,}" for low, high in ranges[1:-1])]
        levels.append(f"{limits[-1]:,} or more")
        instructions = draw.say("Which band is the {label} in?|Grade by {label}.", label=number.label)
    else:
        middle = [number.predicate.format(f"{low:,}-{high - 1:,}") for low, high in ranges[1:-1]]
        levels = [bounded(number, "under", limits[0]), *middle, bounded(number, "at least", limits[-1])]
        levels, instructions = [capital(level) for level in levels], draw.say(RATE, the=domain.the)
    return scene(draw, domain, [number_fact(number, values[index])], [score(draw, instructions, levels, index)])


def checklist(draw: Draw, domain: Domain, side: bool) -> Scene:
    tests = conditions(draw, domain)[: draw.randint(2, 3)]
    met = draw.pick([0, 1] if len(tests) == 2 else [0, 0, 1, 2, 2])
    facts = [tests[0].fact(side), *(test.fact(i < met) for i, test in enumerate(tests[1:]))]
    levels = ["neither", "one of them", "both"] if len(tests) == 2 else ["none", "one", "two", "all three"]
    levels = draw.pick([levels, [f"{count} met" for count in range(len(levels))]])
    checks = "; ".join(draw.mixed([test.predicate for test in tests]))
    frames = "How many of these are true of {the}? {checks}.|Count the checks that {the} passes. {checks}."
    ask = score(draw, draw.say(frames, the=domain.the, checks=capital(checks)), levels, met + side, reverse=0.1)
    return scene(draw, domain, facts, [ask])


def described_levels(draw: Draw, domain: Domain, side: bool) -> Scene:
    """A rubric on two flags, each of whose levels spells out a case."""
    first, second = draw.sample(domain.flags, 2)
    tests = {test.met.label: test for test in conditions(draw, domain)}
    a, b = tests[first.predicate], tests[second.predicate]
    facts = [(a.met, b.met), (a.met, b.unmet), (a.unmet, b.unmet), (a.unmet, b.met)]
    grades = draw.say("Poor/Fair/Good/Excellent|1/2/3/4|Low/Moderate/High/Top|D/C/B/A").split("/")
    cases = [listed([signed(fact.label, fact.value) for fact in pair]) for pair in facts]
    levels = [f"{grade}: {case}" for grade, case in zip(grades, cases, strict=True)]
    index = (draw.randrange(4) + side) % 4
    return scene(draw, domain, facts[index], [score(draw, draw.say(RATE, the=domain.the), levels, index, reverse=0)])


def ladder(draw: Draw, domain: Domain, side: bool) -> Scene:
    """Each level refers to the one below."""
    first, second = conditions(draw, domain)[:2]
    levels = [
        "Bronze: falls short of Silver",
        f"Silver: {first.predicate}",
        f"Gold: meets Silver, and {second.predicate}",
    ]
    indices = draw.sample(range(3), 2)
    index = indices[side]
    facts = [first.fact(index > 0), second.fact(index == 2 if index else 2 in indices)]
    return scene(
        draw, domain, facts, [score(draw, f"Give the highest tier that {domain.the} earns.", levels, index, 0)]
    )
