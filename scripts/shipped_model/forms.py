"""Other ways to write a real row, each of which keeps its meaning and its labels."""

from __future__ import annotations

import re
from typing import Any

from .generators import Row
from .generators.asking import Ask, Draw
from .generators.vocabulary import capital, snake

# Only these subjects are turned round, since where an unknown subject ends cannot be told without parsing.
QUESTION = re.compile(
    r"(Is|Does) ((?:the|this) (?:user's last message|student's answer|new information|message|comment|post|tweet"
    r"|speaker|clause|query|review)) (?!(?:of|in|from|that|and|or|\w+ly)\b)(\w+)([^?.]*)\?"
)
CLAIM = re.compile(r"Does (?:it follow from the text that:|the text (?:support this claim|establish this)\?) (.+)")
# Sources whose option names say enough without their descriptions.
SELF_EXPLANATORY = frozenset({"cebab", "counterfactual_snli", "csabstruct", "hate_offensive", "mnli", "sharc", "snips"})
# Sources whose states settle every yes/no question, and those whose lists always hold the answer.
SETTLED = frozenset({"boolq", "strategyqa", "sms_spam", "nlupp", "casino", "legalbench"})
CLOSED_LISTS = frozenset({"snips", "sib200", "arc", "openbookqa", "ecare"})
WAY_OUT = re.compile(r"none of|all of the", re.IGNORECASE)
STATE_KEYS = ("text", "content", "input", "body")
CODES = ("option_{}", "{}", "label {}", "c{}")


def vary(row: Row, draw: Draw, rate: float = 0.25) -> Row:
    """A copy of `row` in which each change that fits is made with probability `rate`. `row` is left as it was."""
    varied: Row = row | {"state": vary_state(row["state"], draw, rate), "questions": {}, "answers": {}}
    targets = {}
    for key, question in row["questions"].items():
        ask = Ask(question, row["answers"][key], (row.get("targets") or {}).get(key))
        if question["type"] == "noul":
            ask = vary_noul(ask, draw, rate)
        elif question["type"] == "choice":
            ask = vary_choice(ask, draw, rate, row.get("source") in SELF_EXPLANATORY)
        elif draw.chance(rate / 2):
            ask = reverse_levels(ask)
        varied["questions"][key], varied["answers"][key] = ask.question, ask.answer
        if ask.target:
            targets[key] = ask.target
    return varied | {"targets": targets} if targets else varied


def vary_state(state: Any, draw: Draw, rate: float) -> Any:
    if not draw.chance(rate) or isinstance(state, list):
        return state
    if isinstance(state, str):
        return {draw.pick(STATE_KEYS): state}
    if all(isinstance(value, str) for value in state.values()):
        return "\n".join(f"{capital(key)}: {value}" for key, value in state.items())
    return state


def statement(instructions: str) -> str:
    """The claim that a yes/no question asks about, or the question itself if it has no known shape."""
    if claim := CLAIM.fullmatch(instructions):
        return claim[1]
    if not (match := QUESTION.fullmatch(instructions)):
        return instructions
    auxiliary, subject, word, rest = match.groups()
    if auxiliary == "Is":
        return capital(f"{subject} is {word}{rest}.")
    if re.search(r",| (?:or|and) ", rest):  # A second verb may follow, which would have to agree too.
        return instructions
    verb = re.sub(r"(?<=[^aeiou])y$", "ie", word) + ("es" if word.endswith(("s", "sh", "ch", "x", "o")) else "s")
    return capital(f"{subject} {'has' if word == 'have' else verb}{rest}.")


def vary_noul(ask: Ask, draw: Draw, rate: float) -> Ask:
    instructions = ask.question.get("instructions")
    if not isinstance(instructions, str) or ask.question.get("criteria"):
        return ask
    claim = statement(instructions)
    if claim != instructions and draw.chance(min(2 * rate, 1)):
        if draw.chance(0.25):
            criteria = {"true": claim, "false": draw.say("Otherwise.|Anything else.|That is not so.")}
            instructions = draw.say("Apply the criteria.|Is this a match?|Should this be tagged?")
            return ask._replace(question={"type": "noul", "instructions": instructions, "criteria": criteria})
        return ask._replace(question=ask.question | {"instructions": claim})
    if draw.chance(rate / 2):
        order = draw.mixed([0, 1])
        question = ask.question | {"type": "choice", "criteria": {("no", "yes")[side]: None for side in order}}
        return Ask(question, "yes" if ask.answer else "no", ask.target and [ask.target[side] for side in order])
    return ask


def vary_choice(ask: Ask, draw: Draw, rate: float, self_explanatory: bool) -> Ask:
    old: dict[str, Any] = ask.question["criteria"]
    names, descriptions = list(old), list(old.values())
    if self_explanatory and draw.chance(rate):
        descriptions = [None] * len(names)
    if draw.chance(rate) and all(re.fullmatch(r"[A-Za-z][A-Za-z' ]{0,40}", name) for name in names):
        spell = draw.pick([snake, snake, capital, lambda name: snake(name).upper()])
        names = [spell(name) for name in names]
    elif draw.chance(rate / 2) and len(names) <= 12 and not any(re.search(r"\d", name) for name in names):
        descriptions = [f"{name}: {text}" if text else name for name, text in zip(names, descriptions, strict=True)]
        code = draw.pick(CODES)
        names = [code.format(number + 1) for number in range(len(names))]
    if len(set(names)) < len(names):
        return ask
    question = ask.question | {"criteria": dict(zip(names, descriptions, strict=True))}
    return Ask(question, names[list(old).index(str(ask.answer))], ask.target)


def with_idle_option(row: Row, draw: Draw) -> Row:
    """The row with a way out that is never right, so that the model does not take one whenever it is offered.

    Only questions whose labellers agreed get one.
    """
    questions, answers = dict(row["questions"]), dict(row["answers"])
    for key, question in row["questions"].items():
        if key in (row.get("targets") or {}):
            continue
        if question["type"] == "noul" and row["source"] in SETTLED and not question.get("criteria"):
            names = draw.mixed(["yes", "no", draw.say("maybe|unclear|cannot tell|it depends")])
            questions[key] = question | {"type": "choice", "criteria": dict.fromkeys(names)}
            answers[key] = "yes" if answers[key] else "no"
        elif question["type"] == "choice" and row["source"] in CLOSED_LISTS and not WAY_OUT.search(str(question)):
            outside = draw.say("other|none of these|something else|none of the above")
            questions[key] = question | {"criteria": {outside: None} | question["criteria"]}
    return row | {"questions": questions, "answers": answers}


def reverse_levels(ask: Ask) -> Ask:
    levels = ask.question["criteria"]
    question = ask.question | {"criteria": levels[::-1]}
    return Ask(question, len(levels) - 1 - int(ask.answer), ask.target and ask.target[::-1])
