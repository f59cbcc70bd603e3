"""Dates, amounts and counts."""

from __future__ import annotations

from datetime import timedelta

from .asking import Draw, Scene, choice, noul, score, yes_no
from .records import DATE_FORMATS, any_day, date_condition, date_fact, names, number_condition, scene
from .vocabulary import PHRASES, Domain, capital, listed, sentence


def threshold(draw: Draw, domain: Domain, side: bool) -> Scene:
    test = draw.pick([date_condition(draw, domain), *(number_condition(draw, number) for number in domain.numbers)])
    return scene(draw, domain, [test.fact(side)], [yes_no(draw, domain.the, test.predicate, side)])


def time_window(draw: Draw, domain: Domain, side: bool) -> Scene:
    today, style = any_day(draw), draw.pick(DATE_FORMATS)
    window, days = draw.pick([("7 days", 7), ("two weeks", 14), ("30 days", 30), ("90 days", 90), ("a year", 365)])
    ago = [draw.randint(days + 2, 3 * days), draw.randint(1, days - 2)][side]
    fact = date_fact(domain, today - timedelta(ago), style)
    text = " ".join(draw.mixed([f"Today is {style.format(today)}.", sentence(domain.the, fact.predicate)]))
    state = draw.pick([text, text, {"today": style.format(today), f"{domain.noun} {fact.label}": fact.value}])
    word, truth = draw.pick([("less", side), ("more", not side)])
    return state, [yes_no(draw, domain.the, f"was {domain.event} {word} than {window} ago", truth)]


def date_order(draw: Draw, domain: Domain, side: bool) -> Scene:
    subjects, style, start = names(draw, domain, 3), draw.pick(DATE_FORMATS), any_day(draw)
    offsets = sorted(draw.sample(range(draw.pick([25, 200, 1500])), 4))
    days = [start + timedelta(offset) for offset in (offsets[0 if side else 3], offsets[1], offsets[2])]
    lines = [sentence(who, date_fact(domain, day, style).predicate) for who, day in zip(subjects, days, strict=True)]
    word, extreme = draw.pick([("first", min), ("earliest", min), ("last", max), ("most recently", max)])
    which = choice(draw, f"Which {domain.noun} was {domain.event} {word}?", subjects, days.index(extreme(days)))
    a, b = draw.sample(range(3), 2)
    word, truth = draw.pick([("before", days[a] < days[b]), ("after", days[a] > days[b])])
    before = yes_no(draw, subjects[a], f"was {domain.event} {word} {subjects[b]}", truth)
    return " ".join(draw.mixed(lines)), [which, before]


def budget(draw: Draw, domain: Domain, side: bool) -> Scene:
    items = draw.sample(["paperwork", "transport", "the assessment", "advice", "handling", "postage"], 2)
    unit, currency = draw.pick([1, 5, 10, 100]), draw.say("$|€|£")
    costs = [unit * draw.randint(5, 20) for _ in items]
    limit = sum(costs) + unit * draw.randint(1, 8) * (1 if side else -1)
    spent = listed([f"{currency}{cost:,} on {item}" for item, cost in zip(items, costs, strict=True)])
    lines = [f"We spent {spent}.", f"The budget for {domain.the} was {currency}{limit:,}."]
    predicate, truth = draw.pick([("was within budget", side), ("was over budget", not side)])
    asks = [yes_no(draw, "the total", predicate, truth)]
    if costs[0] != costs[1]:
        word, extreme = draw.pick([("more", max), ("less", min)])
        asks.append(choice(draw, f"Which cost {word}?", items, costs.index(extreme(costs))))
    return " ".join(draw.mixed(lines)), asks


def head_count(draw: Draw, domain: Domain, side: bool) -> Scene:
    people = draw.sample(PHRASES["people"].split("|"), 9)
    count, against = draw.pick([1, 1, 2, 3, 4, 4]) + side, draw.randint(1, 4)
    yes, no = draw.say("approved/rejected|looked at/have yet to see|asked about/ignored").split("/")
    no = no.replace("have", "has") if against == 1 else no
    lines = [
        f"{listed(people[5 - count : 5])} {yes} {domain.the}.",
        f"{listed(people[5 : 5 + against])} {no} {domain.the}.",
    ]
    levels = draw.pick([["1", "2", "3", "4", "5"], ["one", "two", "three", "four", "five"]])
    how_many = score(draw, f"How many people {yes} {domain.the}?", levels, count - 1, reverse=0)
    who = draw.chance()
    return " ".join(draw.mixed(lines)), [how_many, noul(f"{people[4 if who else 5]} {yes} {domain.the}.", who)]


def office_hours(draw: Draw, domain: Domain, side: bool) -> Scene:
    opens, closes = draw.randint(7, 11), draw.randint(14, 19)
    outside = draw.pick([draw.randint(4, opens - 1), draw.randint(closes + 1, 23)])
    hour = [outside, draw.randint(opens, closes - 1)][side]
    call = f"a call about {domain.the} came in at {hour:02}:{draw.randint(5, 55):02}."
    state = " ".join(draw.mixed([f"The desk is staffed from {opens:02}:00 to {closes}:00.", capital(call)]))
    predicate, truth = draw.pick([("was within staffed hours", side), ("was outside staffed hours", not side)])
    return state, [yes_no(draw, "the call", predicate, truth)]
