"""Several records at once, as JSON, CSV or a Markdown table."""

from __future__ import annotations

from typing import Any

from .asking import Ask, Draw, Scene, choice, noul, score, yes_no
from .records import Condition, Fact, conditions, names, number_fact, others
from .vocabulary import Domain, is_negative, snake


def table(draw: Draw, domain: Domain, column: list[Fact]) -> tuple[Any, list[str], Ask]:
    """A table of `column` and one other, with its subjects and a question about a cell of the other."""
    subjects, extra = names(draw, domain, len(column)), others(draw, domain, column[0].label)[0]
    truths = [draw.chance() for _ in column]
    header = [domain.noun, *(snake(fact.label) for fact in (column[0], extra.met))]
    ids = [subject.removeprefix(f"{domain.noun} ") for subject in subjects]
    rows = draw.mixed(
        [[id_, fact.value, extra.fact(t).value] for id_, fact, t in zip(ids, column, truths, strict=True)]
    )
    if draw.chance():
        header, *rows = [[row[0], row[2], row[1]] for row in (header, *rows)]
    cells = [[("no", "yes")[cell] if isinstance(cell, bool) else str(cell) for cell in row] for row in (header, *rows)]
    markdown = ["| " + " | ".join(row) + " |" for row in cells]
    forms = [
        [dict(zip(header, row, strict=True)) for row in rows],
        {domain.plural: {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}},
        "\n".join(",".join(f'"{cell}"' if "," in cell else cell for cell in row) for row in cells),
        "\n".join([markdown[0], "|---|---|---|", *markdown[1:]]),
    ]
    who = draw.randrange(len(subjects))
    return draw.pick(forms), subjects, yes_no(draw, subjects[who], extra.predicate, truths[who])


def _column(test: Condition, truths: list[bool]) -> list[Fact]:
    return [test.fact(truth) for truth in truths]


def cell(draw: Draw, domain: Domain, side: bool) -> Scene:
    test = conditions(draw, domain)[0]
    truths = [side, *draw.mixed([True, False, draw.chance()])[: draw.randint(1, 3)]]
    state, subjects, aside = table(draw, domain, _column(test, truths))
    return state, [yes_no(draw, subjects[0], test.predicate, side), aside]


def extreme(draw: Draw, domain: Domain, side: bool) -> Scene:
    number, highest = draw.pick(domain.numbers), draw.chance()
    best, *values = sorted(draw.sample(range(number.least, number.most), draw.randint(4, 5)), reverse=highest)
    values = [best if side else values[-1], *values[:-1]]
    state, subjects, aside = table(draw, domain, [number_fact(number, value) for value in values])
    word = draw.say("highest|largest|greatest" if highest else "lowest|smallest")
    return state, [
        choice(draw, f"Which {domain.noun} has the {word} {number.label}?", subjects, 0 if side else 1),
        aside,
    ]


def matching_rows(draw: Draw, domain: Domain, side: bool) -> Scene:
    test, size = conditions(draw, domain)[0], draw.randint(3, 4)
    count = draw.pick([0, *range(size), size - 1])
    state, _, aside = table(draw, domain, _column(test, [side, *(i < count for i in range(size - 1))]))
    instructions = draw.say(
        "Count each {noun} {that} {test}.|How many rows show {a} {that} {test}?",
        noun=domain.noun,
        a=domain.a,
        that=domain.that,
        test=test.predicate,
    )
    return state, [score(draw, instructions, [str(n) for n in range(size + 1)], count + side, reverse=0), aside]


def quantifier(draw: Draw, domain: Domain, side: bool) -> Scene:
    test = conditions(draw, domain)[0]
    forms = [("Every", True, side), ("At least one", False, side), ("No", False, not side)]
    word, rest, truth = draw.pick(forms[:2] if is_negative(test.predicate) else forms)
    state, _, aside = table(draw, domain, _column(test, [side, *[rest] * draw.randint(2, 3)]))
    return state, [noul(f"{word} {domain.noun} listed {test.predicate}.", truth), aside]


def row_comparison(draw: Draw, domain: Domain, side: bool) -> Scene:
    number = draw.pick(domain.numbers)
    low, middle, high = sorted(draw.sample(range(number.least, number.most), 3))
    values = [high if side else low, middle, draw.randint(number.least, number.most)]
    state, (a, b, _), aside = table(draw, domain, [number_fact(number, value) for value in values])
    word, truth = draw.pick([("higher", side), ("lower", not side)])
    return state, [yes_no(draw, a, f"has a {word} {number.label} than {b}", truth), aside]
