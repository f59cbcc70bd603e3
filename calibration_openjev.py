"""Applies the calibration that a checkpoint carries. Fitting one is the installed package's job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from .answers_openjev import Answer, Confidence, make_answer, softmax
from .questions_openjev import Question


def bucket(kind: str, option_count: int) -> str:
    """Questions of one type and of about the same width share a calibration."""
    size = "2" if option_count <= 2 else "3-5" if option_count <= 5 else "6-10" if option_count <= 10 else "11+"
    return f"{kind}:{size}"


@dataclass(frozen=True)
class Calibration:
    """The `calibration` entry of a config.

    `temperatures` is keyed by bucket ("choice:3-5"), by type ("choice") or by "default"; the finest key applies.
    """

    temperatures: dict[str, float] = field(default_factory=dict)

    def temperature(self, kind: str, option_count: int) -> float:
        keys = (bucket(kind, option_count), kind, "default")
        return next((self.temperatures[key] for key in keys if key in self.temperatures), 1.0)

    def answer(self, question: Question, logits: Sequence[float], confidence: Confidence) -> Answer:
        return make_answer(question, softmax(logits, self.temperature(question.type, len(logits))), confidence)
