"""Messages from people: routing, denied topics, graded attitudes, and moderation by a stated policy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .asking import Ask, Draw, Scene, choice, coded, noul, score, yes_no
from .vocabulary import PHRASES, Domain, Topic, listed

ROUTE = (
    "What is the message about?|Route this message.|Which team should take this?|What does the sender need help with?"
)
MENTIONS = "This is about {name}.|I need help with {name}.|What I want to ask about is {name}."
DENIALS = (
    "This is not about {name}.|I'm not writing about {name}.|I don't need help with {name}."
    "|Never mind {name}; that's settled.|Last time I asked about {name}, but not today.|Don't file this under {name}."
)


def message(draw: Draw, sentences: Sequence[str]) -> Any:
    name = draw.say(PHRASES["people"])
    text = draw.say("|||Hi. |Hello,\n|Good morning. ") + " ".join(sentences)
    return draw.pick([text, text, text, f"{name}: {text}", {"from": name, draw.say("body|text|message"): text}])


def route(draw: Draw, topics: Sequence[Topic], index: int, outside: bool = False) -> Ask:
    """Options with names, descriptions or both, or with names shuffled among the descriptions."""
    instructions, form = draw.say(ROUTE), draw.random()
    options = {topic.name: topic.description for topic in topics}
    if outside:
        options[draw.say(PHRASES["outside"])] = "Any other subject"
    if form < 0.25:
        return coded(draw, instructions, list(options.values()), index)
    if form < 0.35:
        swapped = dict(zip(draw.mixed(list(options)), options.values(), strict=True))
        return choice(draw, f"{instructions} The names are out of date, so trust the descriptions.", swapped, index)
    return choice(draw, instructions, options if form < 0.65 else list(options), index)


def about(draw: Draw, topic: Topic, truth: bool) -> Ask:
    return yes_no(draw, draw.say("the sender|the writer"), f"needs help with {topic.name}", truth)


def routing(draw: Draw, domain: Domain, side: bool) -> Scene:
    topics, count = draw.mixed(domain.topics), draw.randint(2, 3)
    index, asked = draw.sample(range(count + 1), 2)[side], draw.chance()
    # An advert would be a second subject.
    conduct, shown = draw.pick([name for name in PHRASES["conduct"] if name != "advertises something"]), draw.chance()
    state = message(draw, [draw.pick(topics[index].messages), draw.say(PHRASES["conduct"][conduct][not shown])])
    asks = [route(draw, topics[:count], index, outside=True), yes_no(draw, "the message", conduct, shown)]
    return state, asks[: 1 + asked]


def denied_topic(draw: Draw, domain: Domain, side: bool) -> Scene:
    """One topic is named only to be denied, and another is raised."""
    topics = draw.mixed(domain.topics)
    # Naming the raised topic at times keeps "whatever is named is wrong" from working.
    raised = draw.pick([draw.pick(topics[side].messages)] * 2 + [draw.say(MENTIONS, name=topics[side].name)])
    sentences = [draw.say(DENIALS, name=topics[2].name), raised]
    asks = [route(draw, topics[: draw.randint(3, 4)], int(side))]
    asked = draw.pick([0, 1, 0, 1, 2])
    asks.append(about(draw, topics[asked], asked == side))
    return message(draw, draw.mixed(sentences)), asks


def graded(draw: Draw, scale: dict[str, Any], level: int, ends_only: bool) -> Ask:
    if ends_only:
        end = draw.randrange(2)
        return noul(draw.say(scale["claims"][end]), level == 2 * end)
    style, form, instructions = draw.randrange(3), draw.random(), draw.say(scale["asks"])
    options = {names.split("|")[style]: description for names, description, _ in scale["levels"]}
    if form < 0.2:
        return choice(draw, instructions, options, level)
    described = [f"{name}: {description}" for name, description in options.items()]
    return score(draw, instructions, draw.pick([list(options), list(options.values()), described]), level, reverse=0.4)


def attitudes(draw: Draw, domain: Domain, side: bool) -> Scene:
    """One message under three questions: two scales and its topic."""
    topics, sentences, asks = draw.mixed(domain.topics), [], []
    for place, scale in enumerate(draw.sample(list(PHRASES["scales"].values()), 2)):
        ends_only = draw.chance(0.3)
        level = draw.sample([0, 2] if ends_only else [0, 1, 2], 2)[side and place == 0]
        sentences.append(draw.say(scale["levels"][level][2]))
        asks.append(graded(draw, scale, level, ends_only))
    asked = draw.randrange(2)
    asks.append(route(draw, topics[:3], 0) if draw.chance() else about(draw, topics[asked], asked == 0))
    return message(draw, [draw.pick(topics[0].messages), *draw.mixed(sentences)]), asks


def _post(draw: Draw, domain: Domain, conduct: dict[str, bool]) -> Any:
    sentences = [draw.say(PHRASES["conduct"][name][not shown]) for name, shown in conduct.items()]
    return message(draw, [draw.pick(draw.pick(domain.topics).messages), *draw.mixed(sentences)])


def moderation(draw: Draw, domain: Domain, side: bool) -> Scene:
    """Only what the policy lists counts, however rude the rest may be."""
    banned, absent, second, decoy = draw.sample(list(PHRASES["conduct"]), 4)
    present, action = draw.chance(0.6), draw.say("held for review|flagged|escalated|hidden|sent to a person")
    # The second sentence either does something unlisted, or comes close to something that may be listed.
    test = listed(draw.mixed([banned, absent if present else second][: draw.randint(1, 2)]), "or")
    frames = (
        "A message is {action} only if it {test}; then it always is.|Any message that {test} is {action}. No other is."
    )
    if draw.chance(0.3):
        ask = noul(
            f"Should this be {action}?", side, {"true": f"It {test}", "false": "Anything else, however it reads"}
        )
    else:
        ask = yes_no(draw, "this message", f"is {action}", side, draw.say(frames, action=action, test=test))
    other = draw.pick([(second, present)] * 5 + [(absent, False)])
    conduct = {banned if side else decoy: True, second: present}
    return _post(draw, domain, conduct), [ask, yes_no(draw, "the message", *other)]


def house_rules(draw: Draw, domain: Domain, side: bool) -> Scene:
    rules = draw.sample(list(PHRASES["conduct"]), 3)
    broken = draw.sample(range(3), 2)[side]
    text = " ".join(f"Rule {number} is broken by a post that {rule}." for number, rule in enumerate(rules, 1))
    ask = choice(draw, f"{text} Which rule does this post break?", ["rule 1", "rule 2", "rule 3"], broken)
    return _post(draw, domain, {rules[broken]: True}), [ask]


def change_of_mind(draw: Draw, domain: Domain, side: bool) -> Scene:
    topics = draw.mixed(domain.topics)
    turns = [
        f"Agent: Is this about {topics[2].name}?",
        f"Caller: {draw.say('No.|Not this time.|No, it is something different.')} {draw.pick(topics[side].messages)}",
    ]
    return draw.pick([turns, "\n".join(turns)]), [route(draw, topics, int(side))]
