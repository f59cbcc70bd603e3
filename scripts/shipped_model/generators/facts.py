"""Reading facts: negation, what is left unsaid, who did what, and whether a passage bears on a query."""

from __future__ import annotations

from .asking import Draw, Scene, choice, noul, score, three_way, yes_no
from .records import conditions, flag_condition, kind_facts, names, prose, scene, write
from .vocabulary import PHRASES, Domain, capital, question, sentence, signed


def stated(draw: Draw, domain: Domain, side: bool) -> Scene:
    condition = conditions(draw, domain)[0]
    return scene(draw, domain, [condition.fact(side)], [yes_no(draw, domain.the, condition.predicate, side)])


def unstated(draw: Draw, domain: Domain, side: bool) -> Scene:
    """A fact is there, reversed or absent."""
    asked, stand_in, *rest = (flag_condition(draw, flag) for flag in draw.mixed(domain.flags))
    truth = draw.sample([True, False, None], 2)[side]
    spare = stand_in.fact(draw.chance())
    facts = [spare if truth is None else asked.fact(truth), rest[0].fact(draw.chance())]
    kinds, shown = kind_facts(draw, domain)[: draw.randint(2, 4)], draw.randrange(3) > 0
    options = [*(fact.value for fact in kinds), draw.say(PHRASES["unknown"])]
    which = choice(draw, f"What is {domain.the}'s {domain.kind.label}?", options, 0 if shown else -1)
    return write(draw, domain, facts + kinds[:shown]), [three_way(draw, domain.the, asked.predicate, truth), which]


def truth_words(draw: Draw, domain: Domain, side: bool) -> Scene:
    """Claims that the words true, false, yes and no affirm or deny, so that no one word gives the answer."""
    lines, asks = [], []
    for flag, holds in zip(draw.sample(domain.flags, 2), (side, draw.chance()), strict=True):
        affirmed = draw.chance()
        frames = (
            "It is false that {}.|It is not true that {}.|Someone said that {}, but that is wrong.",
            "It is true that {}.|Yes, {}.|Someone said that {}, and that is right.|No, really: {}.",
        )
        claim = f"{domain.the} {signed(flag.predicate, holds == affirmed)}"
        lines.append(draw.pick(frames[affirmed].split("|")).format(claim))
        asks.append(yes_no(draw, domain.the, flag.predicate, holds))
    return " ".join(draw.mixed(lines)), asks


def stray_words(draw: Draw, domain: Domain, side: bool) -> Scene:
    """Plain facts, beside a sentence whose true, false, yes or no is about something else."""
    frames = (
        "The debug setting is {}.|Someone has written {} on the whiteboard.|Box 4 of an unrelated form says {}."
        "|The crossword's last word turned out to be {}.|On the radio, the caller guessed {}.|archived: {}."
        "|An old test printed {}.|My reply to the survey was {}.|Last week's riddle had a simple solution: {}."
    )
    word = draw.say("true|false|false|False|yes|no|wrong")
    lines, asks = [draw.pick(frames.split("|")).format(draw.pick([word, f'"{word}"', f"'{word}'"]))], []
    for flag, holds in zip(draw.sample(domain.flags, draw.randint(1, 2)), (side, draw.chance()), strict=False):
        lines.append(sentence(domain.the, signed(flag.predicate, holds)))
        asks += [yes_no(draw, domain.the, flag.predicate, holds), noul(lines[-1], True)][: 1 + draw.chance(0.3)]
    return " ".join(draw.mixed(lines)), asks


def compound(draw: Draw, domain: Domain, side: bool) -> Scene:
    first, second = conditions(draw, domain)[:2]
    both = "{the} {a} and {b}.|Both of these hold: {the} {a}; {the} {b}."
    either = "{the} {a} or {b}, or both.|At least one of these holds: {the} {a}; {the} {b}."
    neither = "Neither of these holds: {the} {a}; {the} {b}."
    frames, other, truth = draw.pick([(both, True, side), (either, False, side), (neither, False, not side)])
    a, b = draw.mixed([first.predicate, second.predicate])
    ask = noul(capital(draw.say(frames, the=domain.the, a=a, b=b)), truth)
    return scene(draw, domain, [first.fact(side), second.fact(other)], [ask])


def two_subjects(draw: Draw, domain: Domain, side: bool) -> Scene:
    """Options that refer to other options: one, the other, both or neither."""
    subjects, asked = names(draw, domain, 2), conditions(draw, domain)[:2]
    truths = [draw.mixed([side, draw.chance()]), [draw.chance(), draw.chance()]]
    texts = [
        prose(draw, domain, [c.fact(truth[i]).predicate for c, truth in zip(asked, truths, strict=True)], subject)
        for i, subject in enumerate(subjects)
    ]
    a, b = subjects
    lettered = {"D": "Neither the one in A nor the one in B", "A": f"Only {a}", "B": f"Only {b}"}
    lettered["C"] = "The ones in A and B together"
    options = lettered if draw.chance() else ["neither", f"only {a}", f"only {b}", "both"]
    which = choice(draw, f"Which {domain.noun} {asked[0].predicate}?", options, truths[0][0] + 2 * truths[0][1])
    who = draw.randrange(2)
    return " ".join(draw.mixed(texts)), [which, yes_no(draw, subjects[who], asked[1].predicate, truths[1][who])]


def relevance(draw: Draw, domain: Domain, side: bool) -> Scene:
    """A passage answers a query only if it has both the right subject and the right field."""
    subject, stranger = names(draw, domain, 2)
    wanted, unwanted = (condition.fact(draw.chance()) for condition in conditions(draw, domain)[:2])
    if isinstance(wanted.value, bool):
        query = question(subject, wanted.label)
    elif wanted.label.startswith("date"):
        query = f"When was {subject} {domain.event}?"
    else:
        query = draw.say("What is the {label} of {subject}?|{subject} {label}", label=wanted.label, subject=subject)
    passages = [sentence(stranger, wanted.predicate), sentence(subject, unwanted.predicate)]
    passages.append(sentence(subject, wanted.predicate))
    graded = draw.chance(0.35)
    level = draw.sample(range(3), 2)[side] if graded else [draw.randrange(2), 2][side]
    if graded:
        levels = [f"About another {domain.noun}", f"About the right {domain.noun}, but no answer", "Gives the answer"]
        ask = score(draw, draw.say("How relevant is the passage?|Grade the passage against the query."), levels, level)
    else:
        useful = draw.chance(0.75)
        wordings = (
            "The passage leaves the query unanswered.|Is another source needed to answer the query?",
            "Does the passage answer the query?|The passage gives what was asked for.|Is the answer in the passage?",
        )
        ask = noul(draw.say(wordings[useful]), side == useful)
    state = {"query": query, "passage": passages[level]}
    return draw.pick([state, f"Query: {query}\nPassage: {passages[level]}"]), [ask]


def correction(draw: Draw, domain: Domain, side: bool) -> Scene:
    """A later note overrides one of two facts."""
    first, second = conditions(draw, domain)[:2]
    kept = draw.chance()
    before = prose(
        draw, domain, draw.mixed([first.fact(draw.chance()).predicate, second.fact(kept).predicate]), domain.the
    )
    opening = draw.say("Checked again today:|The latest word, which overrides the above:|Final version:")
    state = f"Earlier note: {before}\n{opening} {domain.the} {first.fact(side).predicate}."
    return state, [yes_no(draw, domain.the, first.predicate, side), yes_no(draw, domain.the, second.predicate, kept)]
