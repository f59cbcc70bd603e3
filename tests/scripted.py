"""Stand-ins for a model, whose logits a test dictates, and labelled data whose true probabilities are known."""

from types import SimpleNamespace

import numpy as np

from openjev.data import Example
from openjev.deciding_openjev import DecisionMixin
from openjev.packing_openjev import Encoding
from openjev.questions_openjev import Option, Question, Request, RequestError


class Scripted(DecisionMixin):
    """Answers with `rule(state, question)`; by default, with the logits in the state under the question's id."""

    def __init__(self, rule=lambda state, question: state[question.id], **calibration):
        self.rule, self.config, self.asked = rule, SimpleNamespace(calibration=calibration), 0

    def encode(self, request, truncate=False):
        if request.state == "too long":
            raise RequestError("the state is too long", kind="tokens")
        return Encoding([(request.state, question) for question in request.questions], [0] * len(request.questions))

    def predict(self, encodings, token_budget=None, progress=None):
        self.asked += sum(len(encoding.readings) for encoding in encodings)
        return [[list(self.rule(*reading)) for reading in encoding.readings] for encoding in encodings]


def example(logits, label, kind="choice", copies=1, target=None, **columns):
    """A row that asks the same question `copies` times, to which `Scripted()` answers with `logits`."""
    options = tuple(Option(str(index)) for index in range(len(logits)))
    questions = tuple(Question(f"q{index}", kind, None, options) for index in range(copies))
    target = tuple(target or (float(index == label) for index in range(len(logits))))
    request = Request({question.id: list(logits) for question in questions}, questions)
    return Example(request, (target,) * copies, (label,) * copies, columns=columns)


def draw(random, count, width=3, spread=2.0):
    """Calibrated logits, their probabilities, and labels drawn from those."""
    logits = random.normal(0, spread, (count, width))
    p = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    return logits, p, (p.cumsum(axis=1) < random.random((count, 1))).sum(axis=1)


def planted(random, count, temperature=1.0, width=3, spread=2.0, **settings):
    """Examples whose logits are right once divided by `temperature`."""
    logits, _, labels = draw(random, count, width, spread)
    rows = zip((logits * temperature).tolist(), labels.tolist(), strict=True)
    return [example(row, label, **settings) for row, label in rows]
