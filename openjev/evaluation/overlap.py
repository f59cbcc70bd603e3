"""Telling equal states, so that a model is not calibrated or tested on what it was trained on."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data import Example
from ..questions_openjev import render


def digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def state_keys(examples: Sequence[Example]) -> np.ndarray:
    """A number for each row, the same for equal states whatever their capitals, spacing or order of keys."""
    return np.fromiter(map(_state_key, examples), np.int64, len(examples))


def _state_key(example: Example) -> int:
    request = example.request
    text = render(request.state, compact=True)
    if request.images:
        text += str([digest(repr(image.tobytes() if hasattr(image, "tobytes") else image)) for image in request.images])
    elif not text:  # The questions then hold all that there is to learn.
        text = repr([(question.instructions, sorted(question.keys)) for question in request.questions])
    return digest(" ".join(text.casefold().split()))


def record_training(model: Any, examples: Sequence[Example], held_out: Sequence[Example]) -> None:
    """Note in `config.trained_on` that the model was trained on a data set, apart from the rows `held_out`.

    The note is one hash of all the states together, so it gives none of them away, and the ranks of those held out.
    """
    states = np.unique(state_keys(examples))
    ranks = np.flatnonzero(np.isin(states, state_keys(held_out)))
    note = {"states": _name(states), "held_out": " ".join(map(str, ranks))}
    model.config.trained_on = [*getattr(model.config, "trained_on", ()), note]


def trained_rows(model: Any, examples: Sequence[Example]) -> np.ndarray:
    """Whether each row went into the model's training. Only a whole data set is recognised, though in any order."""
    trained = np.zeros(len(examples), bool)
    if notes := getattr(model.config, "trained_on", None):
        states, ranks = np.unique(state_keys(examples), return_inverse=True)
        for note in notes:
            if note["states"] == _name(states):
                trained |= ~np.isin(ranks, [int(rank) for rank in note["held_out"].split()])
    return trained


def _name(states: np.ndarray) -> str:
    return hashlib.sha256(states.astype("<i8").tobytes()).hexdigest()
