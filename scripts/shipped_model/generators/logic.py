"""Deduction from premises, where a conclusion may follow, be refuted or stay open."""

from __future__ import annotations

from itertools import pairwise

from .asking import Draw, Scene, three_way, yes_no
from .records import kind_facts, names
from .vocabulary import PHRASES, Domain, capital, listed, sentence, signed

Literal = tuple[str, bool]


def implication(draw: Draw, domain: Domain, cause: Literal, effect: Literal) -> str:
    frames = (
        "Every {noun} {that} {cause} {effect}.|If {a} {cause}, then that {noun} {effect}."
        "|Any {noun} {that} {cause} {effect}.|There is no {noun} {that} {cause} and {denied}."
    )
    texts = {"cause": signed(*cause), "effect": signed(*effect), "denied": signed(effect[0], not effect[1])}
    return draw.say(frames, noun=domain.noun, a=domain.a, that=domain.that, **texts)


def _literals(draw: Draw, domain: Domain) -> list[Literal]:
    outcomes = [f"is {outcome}" for outcome in (draw.pick(domain.outcomes), draw.say(PHRASES["outcomes"]))]
    return [(text, draw.chance(0.75)) for text in draw.mixed([*(flag.predicate for flag in domain.flags), *outcomes])]


def chain(draw: Draw, domain: Domain, side: bool) -> Scene:
    """Implications, followed forwards for one subject and backwards for another. Neither has a converse."""
    literals, (ahead, behind) = _literals(draw, domain), names(draw, domain, 2)
    links, varied = literals[: draw.pick([2, 2, 3, 3, 4])], draw.randrange(3)
    (start, start_sign), (end, end_sign) = links[0], links[-1]
    starts, ends = draw.chance(2 / 3), draw.chance(1 / 3)
    if varied == 0:
        starts = side
    elif varied == 1:
        ends = side
    end_fact = end_sign == ends
    if varied == 2:
        starts, end_sign = True, side
        links[-1], end_fact = (end, side), ends
    premises = [implication(draw, domain, cause, effect) for cause, effect in pairwise(links)]
    premises += [implication(draw, domain, *literals[-2:])] * draw.chance(0.4)
    premises += [sentence(ahead, signed(start, start_sign == starts)), sentence(behind, signed(end, end_fact))]
    forwards = three_way(draw, ahead, end, end_sign if starts else None)
    backwards = three_way(draw, behind, start, None if end_fact == end_sign else not start_sign)
    premises = draw.mixed(premises)
    state = draw.pick([" ".join(premises), " ".join(premises), {"premises": premises}])
    return state, [backwards, forwards] if varied == 1 else [forwards, backwards]


def alternatives(draw: Draw, domain: Domain, side: bool) -> Scene:
    """Denying one of two alternatives proves the other. Affirming it settles the other only if both cannot hold."""
    ((first, _), (second, sign), *_), [subject] = _literals(draw, domain), names(draw, domain, 1)
    exclusive, affirmed = draw.pick([(True, side), (False, side), (side, True)])
    options = listed(draw.mixed([first, signed(second, sign)]), "or")
    rule = (
        f"{draw.say('Every|Each')} {domain.noun} either {options}, {'but never' if exclusive else 'or possibly'} both."
    )
    truth = sign if not affirmed else not sign if exclusive else None
    state = " ".join(draw.mixed([rule, sentence(subject, signed(first, affirmed))]))
    return state, [three_way(draw, subject, second, truth)]


def some_or_all(draw: Draw, domain: Domain, side: bool) -> Scene:
    ((first, _), (second, _), *_), [subject] = _literals(draw, domain), names(draw, domain, 1)
    truth = draw.sample([True, False, None], 2)[side]
    word = draw.say({True: "Every|Each", False: "No|Not one", None: "At least one|Not every"}[truth])
    premises = [f"{word} {domain.noun} {domain.that} {first} {second}.", sentence(subject, first)]
    return " ".join(draw.mixed(premises)), [three_way(draw, subject, second, truth)]


def elimination(draw: Draw, domain: Domain, side: bool) -> Scene:
    kinds, [subject] = kind_facts(draw, domain)[:3], names(draw, domain, 1)
    possible = domain.kind.predicate.format(listed(draw.mixed([kind.value for kind in kinds]), "or"))
    denials = draw.mixed([signed(kind.predicate, False) for kind in (kinds[2], kinds[side])])
    state = f"{capital(subject)} {possible}. We have since learned that {subject} {listed(denials)}."
    return state, [yes_no(draw, subject, kinds[0].predicate, side)]
