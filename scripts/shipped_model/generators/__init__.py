"""Seeded generators of rule-labelled rows.

A template is a function of a `Draw`, a domain and a side. Given one seed, its two sides differ in one fact or
clause, and so in the answer to the first question.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

from . import chances, criteria, facts, logic, long_states, messages, quantities, rules, tables
from .asking import Draw, Scene
from .vocabulary import DOMAINS, Domain

Row = dict[str, Any]
Template = Callable[[Draw, Domain, bool], Scene]

# How often each template is drawn.
TRAINED: dict[Template, float] = {
    facts.stated: 2, facts.unstated: 3, facts.truth_words: 2, facts.compound: 2, facts.two_subjects: 2,
    facts.relevance: 4,
    rules.all_or_any: 5, rules.exception: 5, rules.changed_clause: 3, rules.missing_condition: 4,
    rules.out_of_scope: 3, rules.first_match: 3,
    criteria.coded_options: 3, criteria.outside_option: 1, criteria.noul_criteria: 4, criteria.bands: 3,
    criteria.checklist: 2, criteria.described_levels: 2,
    quantities.threshold: 2, quantities.time_window: 2, quantities.date_order: 1.5, quantities.budget: 1.5,
    quantities.head_count: 1,
    tables.cell: 2, tables.extreme: 1.5, tables.matching_rows: 1, tables.quantifier: 1.5,
    logic.chain: 6, logic.alternatives: 2, logic.some_or_all: 2,
    messages.routing: 3, messages.denied_topic: 4, messages.attitudes: 4, messages.moderation: 4,
    chances.stated_chance: 2, chances.random_pick: 2,
    long_states.needles: 1,
}  # fmt: skip
HELD_OUT: tuple[Template, ...] = (
    facts.correction, rules.disqualifiers, rules.two_tracks, criteria.ladder, quantities.office_hours,
    tables.row_comparison, logic.elimination, messages.house_rules, messages.change_of_mind, chances.odds,
)  # fmt: skip
SPLITS = ("train", "held_out_templates", "held_out_domains")
# A pair shows what matters but costs twice the tokens, so in training the other draws give one side only.
PAIRED_IN_TRAINING = 0.3


def to_row(id_: str, scene: Scene, **columns: Any) -> Row:
    state, asks = scene
    by_id = {f"q{index}": ask for index, ask in enumerate(asks)}
    row = {"id": id_, "state": state, "questions": {key: ask.question for key, ask in by_id.items()}}
    row["answers"] = {key: ask.answer for key, ask in by_id.items()}
    if targets := {key: [round(p, 12) for p in ask.target] for key, ask in by_id.items() if ask.target}:
        row["targets"] = targets
    return row | columns


def contrast_pair(template: Template, domain: Domain, key: str) -> list[Row]:
    skill = template.__module__.rpartition(".")[2]
    columns = {"source": f"generated_{skill}", "template": template.__name__, "domain": domain.noun, "pair": key}
    return [to_row(f"{key}-{side:d}", template(Draw(key), domain, side), **columns) for side in (False, True)]


def generate(split: str, rows: int, seed: int = 0) -> Iterator[Row]:
    """`rows` rows of one of `SPLITS`. A longer run starts with the rows of a shorter one."""
    if split not in SPLITS:
        raise ValueError(f"there is no split {split!r}; use one of {', '.join(SPLITS)}")
    return islice(_endless(split, seed), rows)


def _endless(split: str, seed: int) -> Iterator[Row]:
    draw = Draw(f"{split}-{seed}")
    weights = dict.fromkeys(HELD_OUT, 1.0) if split == "held_out_templates" else TRAINED
    domains = [domain for domain in DOMAINS if domain.held_out == (split == "held_out_domains")]
    for index in count():
        [template] = draw.choices(list(weights), list(weights.values()))
        pair = contrast_pair(template, draw.pick(domains), f"{split}-{seed}-{index}")
        if split != "train" or draw.chance(PAIRED_IN_TRAINING):
            yield from draw.mixed(pair)
        else:
            yield draw.pick(pair) | {"pair": None}
