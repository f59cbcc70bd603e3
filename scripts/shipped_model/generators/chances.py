"""Stated chances, whose targets are the exact probabilities."""

from __future__ import annotations

from .asking import Ask, Draw, Scene, choice, noul
from .records import kind_facts
from .vocabulary import Domain, capital, listed, question, sentence, signed, snake


def likely(draw: Draw, subject: str, predicate: str, probability: float) -> Ask:
    text = draw.pick([question, sentence])(subject, predicate)
    if draw.chance(0.3):
        text, probability = sentence(subject, signed(predicate, False)), 1 - probability
    return noul(text, probability > 0.5)._replace(target=[1 - probability, probability])


def stated_chance(draw: Draw, domain: Domain, side: bool) -> Scene:
    frames = (
        "There is a {p}% chance that {claim}.|The probability that {claim} is {share:.2f}."
        "|We put the chance that {claim} at {p} percent.|In {p} of 100 cases like this one, {claim}."
    )
    lines, asks = [], []
    for flag, high in zip(draw.sample(domain.flags, 2), (side, draw.chance()), strict=True):
        percent, holds = draw.pick([draw.randint(1, 49), 5 * draw.randint(1, 9)]), draw.chance(0.75)
        percent = 100 - percent if high else percent
        claim = f"{domain.the} {signed(flag.predicate, holds)}"
        line = draw.say(frames, p=percent, share=percent / 100, claim=claim)
        lines.append(line.replace(" a 8", " an 8").replace(" a 11%", " an 11%").replace(" a 18%", " an 18%"))
        asks.append(likely(draw, domain.the, flag.predicate, (percent if holds else 100 - percent) / 100))
    return " ".join(draw.mixed(lines)), asks


def random_pick(draw: Draw, domain: Domain, side: bool) -> Scene:
    kinds = kind_facts(draw, domain)[: draw.randint(2, 4)]
    most, *counts = sorted(draw.sample(range(1, draw.pick([10, 30, 90])), len(kinds) + 1), reverse=True)
    counts = [most if side else counts[-1], *counts[:-1]]
    shares = {snake(kind.value): count / sum(counts) for kind, count in zip(kinds, counts, strict=True)}
    tally = dict(draw.mixed([(kind.value, count) for kind, count in zip(kinds, counts, strict=True)]))
    picked = draw.say(
        "One {noun} is picked at random.|We draw one {noun} blindly, each as likely as the next.", noun=domain.noun
    )
    heading = f"{domain.plural} by {domain.kind.label}"
    text = f"{capital(heading)}: {listed([f'{value} ({count})' for value, count in tally.items()])}. {picked}"
    instructions = f"What is the {domain.kind.label} of the chosen {domain.noun}?"
    which = choice(draw, instructions, [kind.value for kind in kinds], 0 if side else 1)
    asks = [which._replace(target=[shares[snake(name)] for name in which.question["criteria"]])]
    return draw.pick([text, text, {heading: tally, "procedure": picked}]), asks


def odds(draw: Draw, domain: Domain, side: bool) -> Scene:
    flag, total = draw.pick(domain.flags), draw.pick([5, 8, 10, 12, 20, 50])
    few = draw.randint(2, (total - 1) // 2)
    count = total - few if side else few
    state = (
        f"A hat holds {total} slips, each naming a different {domain.noun}."
        f" Exactly {count} name one {domain.that} {flag.predicate}. One slip is drawn."
    )
    return state, [likely(draw, f"the {domain.noun} drawn", flag.predicate, count / total)]
