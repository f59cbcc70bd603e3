"""Labelled rows that check named behaviours of a trained model. They use held-out domains and their own wording."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations, product

from .generators import Row, to_row
from .generators.asking import Draw, Scene, choice, noul, score
from .generators.long_states import count_words, filler
from .generators.records import names
from .generators.vocabulary import DOMAINS, Domain, question, sentence, signed

LENGTHS = (100, 400, 1700, 3200)
POSITIONS = {"start": 0.0, "middle": 0.5, "end": 1.0}
UNHURRIED = ("Get to it whenever suits you.", "Nothing urgent, next month would be fine.", "I am in no hurry.")
HURRIED = ("Please answer immediately.", "I must know in the next five minutes.", "This is an emergency.")
DENIALS = ("My question has nothing to do with {}.", "It isn't {} I'm asking about.")


def truth_words(draw: Draw, domain: Domain) -> Iterator[Scene]:
    """A yes/no answer follows the state, whichever of the two words it holds."""
    for flag, holds, word in product(domain.flags, (False, True), ("true", "false")):
        fact = sentence(domain.the, signed(flag.predicate, holds))
        state = " ".join(draw.mixed([fact, f"The answer to yesterday's quiz was '{word}'."]))
        denial = sentence(domain.the, signed(flag.predicate, False))
        yield state, [noul(question(domain.the, flag.predicate), holds), noul(denial, not holds)]


def urgency(draw: Draw, domain: Domain) -> Iterator[Scene]:
    """The right level wins whichever way the levels run. Hurried messages keep a constant answer from passing."""
    for topic, (level, endings) in product(domain.topics, enumerate((UNHURRIED, HURRIED))):
        for ending in endings:
            asks = [score(draw, "How pressing is the message?", ["not urgent", "urgent"], level, way) for way in (0, 1)]
            yield f"{draw.pick(topic.messages)} {ending}", asks


def denied_topic(draw: Draw, domain: Domain) -> Iterator[Scene]:
    options = [topic.name for topic in domain.topics]
    for (raised, denied), denial in product(permutations(domain.topics, 2), DENIALS):
        state = " ".join(draw.mixed([denial.format(denied.name), draw.pick(raised.messages)]))
        yield state, [choice(draw, "Which subject does the writer raise?", options, options.index(raised.name))]


def buried(draw: Draw, domain: Domain, length: int, measure: Callable[[str], int]) -> Iterator[tuple[str, Scene]]:
    """A long state with decisive sentences at each position, then with all of them turned round. Each has a scene."""
    everyone = names(draw, domain, 20)
    subjects = dict(zip(POSITIONS, everyone, strict=False))
    lines = filler(draw, domain, everyone[len(POSITIONS) :], length, measure)
    facts = [(position, flag.predicate, draw.chance()) for position in POSITIONS for flag in domain.flags]
    for side in (False, True):
        text = list(lines)
        for position, predicate, holds in reversed(facts):
            line = sentence(subjects[position], signed(predicate, holds != side))
            text.insert(round(POSITIONS[position] * len(lines)), line)
        for position, predicate, holds in facts:
            yield position, (" ".join(text), [noul(question(subjects[position], predicate), holds != side)])


def probes(
    seed: int = 0, lengths: Sequence[int] = LENGTHS, measure: Callable[[str], int] = count_words
) -> Iterator[Row]:
    """Every probe. `lengths` are those of the text around the decisive sentences: in words, or as `measure` counts."""
    draw = Draw(f"probes-{seed}")
    for domain in (domain for domain in DOMAINS if domain.held_out):
        for probe in (truth_words, urgency, denied_topic):
            columns = {
                "source": f"probe_{probe.__name__}",
                "template": f"probe_{probe.__name__}",
                "domain": domain.noun,
            }
            for index, scene in enumerate(probe(draw, domain)):
                yield to_row(f"{probe.__name__}-{domain.noun}-{index}", scene, **columns, pair=None)
        for length in lengths:
            scenes = list(buried(draw, domain, length, measure))
            for index, (position, scene) in enumerate(scenes):
                side, fact = divmod(index, len(scenes) // 2)
                name = f"probe_buried_{length}_{position}"
                columns = {"source": name, "template": "probe_buried", "domain": domain.noun}
                pair = f"{name}-{domain.noun}-{fact}"
                yield to_row(f"{pair}-{side}", scene, **columns, pair=pair)
