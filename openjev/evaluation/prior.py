"""The state-blind prior: the best that can be done by knowing only how often each question has each answer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from .predictions import Item

# The shares come from the very labels that they are scored on, so in a smaller group they would give the answers away.
SAME_ID_QUESTIONS, SAME_WORDING_QUESTIONS = 5, 20


def prior_probabilities(items: Sequence[Item]) -> list[list[float]]:
    """The mean target of the questions with the same options and wording, or else id, or else equal probabilities."""

    @cache
    def canonical(kind: str, names: tuple[str, ...]) -> tuple[int, list[int]]:
        """A hash of the options whatever their order, and the order that lines them up."""
        order = sorted(range(len(names)), key=names.__getitem__)
        return hash((kind, *(names[index] for index in order))), order

    options = [canonical(item.truth.type, item.names) for item in items]
    priors = [[1 / len(item.names)] * len(item.names) for item in items]
    for field, fewest in (("id", SAME_ID_QUESTIONS), ("wording", SAME_WORDING_QUESTIONS)):
        groups = defaultdict(list)
        for index, item in enumerate(items):
            groups[options[index][0], getattr(item, field)].append(index)
        for indices in groups.values():
            if len(indices) < fewest:
                continue
            orders = np.array([options[index][1] for index in indices])
            targets = np.array([items[index].truth.target for index in indices])
            shares = np.take_along_axis(targets, orders, axis=1).mean(axis=0)
            for index, row in zip(indices, shares[orders.argsort(axis=1)].tolist(), strict=True):
                priors[index] = row
    return priors
