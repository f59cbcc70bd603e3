"""From what a row says is right to an option's index and a target distribution."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from ..questions_openjev import Question, RequestError, render
from .rows import cell_text, fold, listing

SUM_TOLERANCE = 0.02  # Published shares are rounded.
NOUL_WORDS = {"false": 0, "no": 0, "n": 0, "0": 0, "0.0": 0, "true": 1, "yes": 1, "y": 1, "1": 1, "1.0": 1}


def option_index(question: Question, label: Any) -> int:
    """The option that a label names: as typed, or else in another letter case, if only one fits."""
    typed = cell_text(label)
    if question.type == "noul":
        if fold(typed) not in NOUL_WORDS:
            raise RequestError(f"{typed!r:.60} is no answer to a noul; use true or false, yes or no, or 1 or 0")
        return NOUL_WORDS[fold(typed)]
    names = [render(option.name) for option in question.options]
    found = [index for index, name in enumerate(names) if name == typed]
    found = found or [index for index, name in enumerate(names) if fold(name) == fold(typed)]
    if len(found) == 1:
        return found[0]
    # Where levels are named by numbers, such as 1 to 5, a number is always a name.
    if question.type == "score" and not any(name[:1].isdigit() for name in names):
        if (number := re.fullmatch(r"(\d{1,4})(\.0+)?", typed)) and int(number[1]) < len(names):
            return int(number[1])
        raise RequestError(f"{typed!r:.60} is not a level; use 0 to {len(names) - 1}, or one of {listing(names)}")
    raise RequestError(f"{typed!r:.60} is not one of the options; use one of {listing(names)}")


def one_hot(index: int, count: int) -> tuple[float, ...]:
    return (0.0,) * index + (1.0,) + (0.0,) * (count - index - 1)


def distribution(question: Question, shares: Any) -> tuple[float, ...]:
    """Check shares given in option order or by option, and make their sum exact."""
    count = len(question.options)
    if isinstance(shares, Mapping) and set(shares) <= set(question.keys):
        shares = [shares.get(key) or 0.0 for key in question.keys]
    if not isinstance(shares, list | tuple) or len(shares) != count:
        raise RequestError(f"its target must list {count} probabilities, one for each option, not {shares!r:.60}")
    if not all(is_amount(share) for share in shares):
        raise RequestError(f"its target must hold numbers from 0 to 1, not {shares!r:.60}")
    if abs((total := sum(shares)) - 1) > SUM_TOLERANCE:
        raise RequestError(f"its target sums to {total:.4g}; give probabilities that sum to 1")
    return tuple(share / total for share in shares)


def is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf
