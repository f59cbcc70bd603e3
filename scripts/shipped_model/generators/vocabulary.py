"""The phrase tables, and the little grammar that turns a predicate into its negation or a question."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


class Flag(NamedTuple):
    predicate: str
    synonym: str
    opposite: str


class Number(NamedTuple):
    label: str
    predicate: str
    least: int
    most: int


class Kind(NamedTuple):
    label: str
    predicate: str
    values: list[str]


class Topic(NamedTuple):
    name: str
    description: str
    messages: list[str]


@dataclass(frozen=True)
class Domain:
    """A kind of record, and the topics that people write in about. `domains.toml` explains the fields."""

    noun: str
    event: str
    outcomes: list[str]
    flags: list[Flag]
    numbers: list[Number]
    kind: Kind
    topics: list[Topic]
    person: bool = False
    held_out: bool = False

    @property
    def the(self) -> str:
        return f"the {self.noun}"

    @property
    def a(self) -> str:
        return f"{'an' if self.noun[0] in 'aeiou' else 'a'} {self.noun}"

    @property
    def that(self) -> str:
        return "who" if self.person else "that"

    @property
    def plural(self) -> str:
        return self.noun + ("es" if self.noun.endswith("h") else "s")


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def _domain(noun: str, table: dict[str, Any]) -> Domain:
    flags, numbers, topics = ([line.split("|") for line in table.pop(key)] for key in ("flags", "numbers", "topics"))
    label, predicate, *values = table.pop("kind").split("|")
    return Domain(
        noun,
        flags=[Flag(*flag) for flag in flags],
        numbers=[Number(name, text, int(least), int(most)) for name, text, least, most in numbers],
        kind=Kind(label, predicate, values),
        topics=[Topic(name, description, messages) for name, description, *messages in topics],
        **table,
    )


DOMAINS = [_domain(noun, table) for noun, table in _read("domains.toml").items()]
PHRASES = _read("phrases.toml")


def is_negative(predicate: str) -> bool:
    return predicate.split()[1:2] == ["not"]


def _auxiliary(predicate: str) -> tuple[str, str]:
    verb, _, rest = predicate.partition(" ")
    if verb in ("is", "was"):
        return verb, rest
    return "does", f"{'have' if verb == 'has' else verb[:-1]} {rest}".strip()


def signed(predicate: str, holds: bool) -> str:
    """A positive predicate as it stands, or negated: "weighs 3 kg" becomes "does not weigh 3 kg"."""
    return predicate if holds else "{} not {}".format(*_auxiliary(predicate))


def question(subject: str, predicate: str) -> str:
    auxiliary, rest = _auxiliary(predicate)
    return capital(f"{auxiliary} {subject} {rest}?")


def sentence(subject: str, predicate: str) -> str:
    return capital(f"{subject} {predicate}.")


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def snake(text: str) -> str:
    return re.sub(r"\W+", "_", text.lower().replace("'", "")).strip("_")


def listed(items: Sequence[str], word: str = "and") -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} {word} {items[-1]}"
