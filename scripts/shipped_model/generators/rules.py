"""Applying a written policy: conditions, exceptions, gaps in the facts, and rules that do not apply."""

from __future__ import annotations

from collections.abc import Sequence

from .asking import Draw, Scene, choice, three_way, yes_no
from .records import Condition, Fact, bounded, conditions, number_fact, round_limits, scene, write
from .vocabulary import PHRASES, Domain, capital, listed

# Each says what happens when the test fails too, so that no answer rests on reading "if" as "only if".
RULES = (
    "{a} is {outcome} if, and only if, {it} {test}.|Every {noun} {that} {test} is {outcome}. No other {noun} is."
    "|If {a} {test}, {it} is {outcome}; otherwise not.|{a} is {outcome} exactly when {it} {test}."
    "|By default {a} is not {outcome}, but one {that} {test} is."
    "|Any {noun} {that} {test} is {outcome}; the rest are not."
)
EXCEPTIONS = (
    "However, {a} {that} {test} is never {outcome}.|Exception: no {noun} {that} {test} is {outcome}."
    "|Even so, if {a} {test}, {it} is not {outcome}.|One thing overrides this: {a} {that} {test} cannot be {outcome}."
)


def clause(draw: Draw, domain: Domain, frames: str, outcome: str, test: str) -> str:
    it = f"that {domain.noun}" if domain.person else "it"
    slots = {"a": domain.a, "noun": domain.noun, "that": domain.that, "it": it}
    return capital(draw.say(frames, outcome=outcome, test=test, **slots))


def any_outcome(draw: Draw, domain: Domain) -> str:
    return draw.pick([*domain.outcomes, draw.say(PHRASES["outcomes"])])


def joined(draw: Draw, tests: Sequence[Condition], word: str) -> str:
    return listed(draw.mixed([test.predicate for test in tests]), word)


def ruling(draw: Draw, domain: Domain, policy: str, outcome: str, facts: Sequence[Fact], granted: bool) -> Scene:
    """The policy goes with the question or into the state."""
    in_question = draw.chance(0.4)
    ask = yes_no(draw, domain.the, f"is {outcome}", granted, policy * in_question)
    return scene(draw, domain, facts, [ask], "" if in_question else policy)


def all_or_any(draw: Draw, domain: Domain, side: bool) -> Scene:
    tests, outcome, needs_all = (
        conditions(draw, domain)[: draw.pick([1, 2, 2, 3])],
        any_outcome(draw, domain),
        draw.chance(),
    )
    policy = clause(draw, domain, RULES, outcome, joined(draw, tests, "and" if needs_all else "or"))
    facts = [tests[0].fact(side), *(test.fact(needs_all) for test in tests[1:])]
    return ruling(draw, domain, policy, outcome, facts, side)


def exception(draw: Draw, domain: Domain, side: bool) -> Scene:
    (test, bar), outcome = conditions(draw, domain)[:2], any_outcome(draw, domain)
    frames = "{a} {that} {test} is {outcome}|{a} is {outcome} if {it} {test}|As a rule, {a} {that} {test} is {outcome}"
    policy = clause(draw, domain, frames, outcome, test.predicate) + draw.say(
        ", and others are not. |; otherwise not. "
    )
    policy += clause(draw, domain, EXCEPTIONS, outcome, bar.predicate)
    facts = [test.met, bar.fact(not side)] if draw.chance(0.65) else [test.fact(side), bar.unmet]
    return ruling(draw, domain, policy, outcome, facts, side)


def changed_clause(draw: Draw, domain: Domain, side: bool) -> Scene:
    """The facts stay, and the policy's limit or its "and" changes."""
    outcome = any_outcome(draw, domain)
    if draw.chance():
        number, upwards = draw.pick(domain.numbers), draw.chance()
        low, high = round_limits(draw, number, 2)
        comparison = draw.say("at least|more than|over" if upwards else "at most|less than|under")
        test = bounded(number, comparison, low if side == upwards else high)
        facts = [number_fact(number, draw.randint(low + 1, high - 1))]
    else:
        tests = conditions(draw, domain)[:2]
        test, facts = joined(draw, tests, "or" if side else "and"), [tests[0].met, tests[1].unmet]
    return ruling(draw, domain, clause(draw, domain, RULES, outcome, test), outcome, facts, side)


def missing_condition(draw: Draw, domain: Domain, side: bool) -> Scene:
    """A fact is missing, which leaves the outcome open only if the known fact does not settle it."""
    (first, second, spare), outcome, needs_all = conditions(draw, domain)[:3], any_outcome(draw, domain), draw.chance()
    policy = clause(draw, domain, RULES, outcome, joined(draw, [first, second], "and" if needs_all else "or"))
    filler = spare.fact(draw.chance())
    cases: list[tuple[list[Fact], bool | None]] = [
        ([first.fact(not needs_all), filler], not needs_all),
        ([first.fact(needs_all), filler], None),
        ([first.fact(needs_all), second.fact(needs_all)], needs_all),
        ([first.fact(needs_all), second.fact(not needs_all)], not needs_all),
    ]
    facts, truth = cases[draw.randrange(3) + side]  # Neighbours differ in one fact.
    return write(draw, domain, facts, policy), [three_way(draw, domain.the, f"is {outcome}", truth)]


def out_of_scope(draw: Draw, domain: Domain, side: bool) -> Scene:
    scope, test = conditions(draw, domain)[:2]
    frames = (
        "This rule covers only {a} {that} {test}. Such {a} passes only if {it} {outcome}; nothing else is checked."
        "|If {a} {test}, we require that the {noun} {outcome}. Other cases are outside this rule."
        "|Applies to: any {noun} {that} {test}. Requirement: {it} {outcome}."
    )
    policy, index = clause(draw, domain, frames, test.predicate, scope.predicate), draw.sample(range(3), 2)
    holds = index[side] == 0 if index[side] < 2 else index[not side] == 0
    options = draw.say(
        "complies/violates/not applicable|pass/fail/out of scope|rule met/rule broken/rule does not apply"
    )
    instructions = draw.say("How does {the} stand under the rule?|Check {the} against the rule.", the=domain.the)
    ask = choice(draw, instructions, options.split("/"), index[side])
    return scene(draw, domain, [scope.fact(index[side] < 2), test.fact(holds)], [ask], policy)


def first_match(draw: Draw, domain: Domain, side: bool) -> Scene:
    tests = conditions(draw, domain)[:2]
    actions = draw.mixed(
        draw.say("approve/review/decline|keep/archive/escalate|green/amber/red|Ana/Omar/Wei").split("/")
    )
    steps = [f"{i + 1}. If {domain.the} {test.predicate}: {actions[i]}." for i, test in enumerate(tests)]
    opening = draw.say("Use the first line that fits.|Earlier steps win.|Stop at the first match.")
    policy = " ".join([opening, *steps, f"3. Otherwise: {actions[2]}."])
    indices = draw.sample(range(3), 2)
    index = indices[side]
    facts = [tests[0].fact(index == 0), tests[1].fact(1 in indices if index == 0 else index == 1)]
    ask = choice(
        draw, draw.say("What is the result?|Which outcome do the steps give?|Apply the steps."), actions, index
    )
    return scene(draw, domain, facts, [ask], policy)


def disqualifiers(draw: Draw, domain: Domain, side: bool) -> Scene:
    bars, outcome = conditions(draw, domain)[:2], any_outcome(draw, domain)
    frames = (
        "Each {noun} is {outcome}, save for one {that} {test}."
        "|{a} is always {outcome} unless {it} {test}, which rules it out."
        "|We turn down {a} {that} {test}. Any other {noun} is {outcome}."
    )
    policy = clause(draw, domain, frames, outcome, joined(draw, bars, "or"))
    return ruling(draw, domain, policy, outcome, [bars[0].fact(not side), bars[1].unmet], side)


def two_tracks(draw: Draw, domain: Domain, side: bool) -> Scene:
    """Which requirement counts depends on another fact."""
    (switch, first, second), outcome, met = conditions(draw, domain)[:3], any_outcome(draw, domain), draw.chance()
    policy = (
        f"Where {domain.a} {switch.predicate}, the sole test for being {outcome} is that {domain.the}"
        f" {first.predicate}. In all other cases the sole test is that {domain.the} {second.predicate}."
    )
    return ruling(
        draw, domain, policy, outcome, [switch.fact(side), first.fact(met), second.fact(not met)], side == met
    )
