"""Outside options: those, such as "other", that are right when no other is."""

from __future__ import annotations

from ..questions_openjev import Option, Question

NONE_OF_THE_ABOVE = Option("none of the above")
NAMES = {"none of the above", "none of these", "none", "neither", "other", "out of scope", "oos"}


def outside_option(question: Question) -> int | None:
    """The index of a choice's outside option, if it has one."""
    return next((index for index, key in enumerate(question.keys) if key.casefold().replace("_", " ") in NAMES), None)
