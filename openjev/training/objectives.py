"""The objectives of the reinforcement stage, and the names by which a setting calls any loss."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import TypeAlias

import torch
from torch import Tensor

from ..questions_openjev import Content, Question
from .losses import Brier, Decisions, LogLoss, Loss, RankedProbability, Spherical, log_probabilities

# (state, question, the chosen options as an answer names them) -> whether each was right
Feedback: TypeAlias = Callable[[Content, Question, list[str]], Sequence[float]]


@dataclass(frozen=True)
class _Anchored(Loss):
    alpha: float = 0.5
    beta: float = 0.01

    @property
    def needs_reference(self) -> bool:
        return self.beta != 0

    def anchor(self, logits: Tensor, decisions: Decisions) -> Tensor | float:
        """beta KL(p || reference), summed exactly."""
        if not self.needs_reference:
            return 0.0
        if decisions.reference is None:
            raise ValueError(f"{type(self).__name__} needs reference probabilities; run it in a ReinforceCallback")
        gaps = log_probabilities(logits) - log_probabilities(decisions.reference)
        return self.beta * (logits.softmax(dim=1) * gaps).sum(dim=1)


@dataclass(frozen=True)
class ExactReinforce(_Anchored):
    """(alpha / 2) Brier + (1 - alpha) cross-entropy + beta KL: the mean gradient of `Reinforce`, without its noise."""

    def __call__(self, logits: Tensor, decisions: Decisions) -> Tensor:
        fit = self.alpha / 2 * Brier() + (1 - self.alpha) * LogLoss()
        return fit(logits, decisions) + self.anchor(logits, decisions)


@dataclass(frozen=True)
class Reinforce(_Anchored):
    """REINFORCE-A, which learns a distribution from whether sampled actions were right. Only its gradient has meaning.

    Args:
        alpha: The mix of scores that it follows, from 0 (cross-entropy) to 1 (Brier).
        beta: The weight of the KL term.
        actions: How many actions to draw for each question.
        exploration: The share of them that is uniform.
        feedback: Says which actions were right. By default they are held against one outcome drawn from the target.
    """

    actions: int = 16
    exploration: float = 0.1
    feedback: Feedback | None = None

    def __post_init__(self) -> None:
        if self.actions < 1 or not 0 < self.exploration <= 1:
            raise ValueError("Reinforce needs at least one action, and exploration above 0 and at most 1")

    def __call__(self, logits: Tensor, decisions: Decisions) -> Tensor:
        actions = torch.multinomial(self.behaviour(logits), self.actions, replacement=True)
        return self.given(logits, decisions, actions, self.observe(decisions, actions))

    def behaviour(self, logits: Tensor) -> Tensor:
        real = logits.isfinite().to(logits.dtype)
        return torch.lerp(logits.detach().softmax(dim=1), real / real.sum(dim=1, keepdim=True), self.exploration)

    def observe(self, decisions: Decisions, actions: Tensor) -> Tensor:
        """Whether each action, [questions, actions], was right."""
        if self.feedback is None:
            return actions == torch.multinomial(decisions.targets, 1)
        results = []
        for asked, chosen in zip(decisions.asked, actions.tolist(), strict=True):
            keys = asked.question.keys
            result = self.feedback(asked.example.request.state, asked.question, [keys[index] for index in chosen])
            if len(result) != len(chosen) or not all(0 <= value <= 1 for value in result):
                raise ValueError(f"feedback must give {len(chosen)} values from 0 to 1, one per action, not {result}")
            results.append([float(value) for value in result])
        return torch.tensor(results, device=actions.device)

    def given(self, logits: Tensor, decisions: Decisions, actions: Tensor, right: Tensor) -> Tensor:
        """The loss for actions already drawn from `behaviour`, and whether each was right."""
        p = logits.softmax(dim=1)
        chosen, chance = p.detach().gather(1, actions), self.behaviour(logits).gather(1, actions)
        rewards = right * (self.alpha * chosen + 1 - self.alpha) / chance
        baselines = (rewards.sum(dim=1, keepdim=True) - rewards) / max(actions.shape[1] - 1, 1)
        advantages = rewards - chosen / chance * baselines
        sampled = (advantages * logits.log_softmax(dim=1).gather(1, actions)).mean(dim=1)
        return self.alpha / 2 * p.square().sum(dim=1) - sampled + self.anchor(logits, decisions)


@dataclass(frozen=True)
class GaussianLogits(Loss):
    """Laya's update: perturb the logits, and move towards the draws that score best. Laya adds `LogLoss()` to it.

    Advantages are scaled by their spread within a pass, so the result depends on how questions are batched.

    Args:
        draws: Perturbations for each question.
        first_sigma, last_sigma: Their standard deviation, which falls linearly over the run.
    """

    draws: int = 4
    first_sigma: float = 0.4
    last_sigma: float = 0.1

    def __call__(self, logits: Tensor, decisions: Decisions) -> Tensor:
        sigma = self.first_sigma + (self.last_sigma - self.first_sigma) * decisions.progress
        real = logits.isfinite()
        noise = sigma * torch.randn(self.draws, *logits.shape, device=logits.device, dtype=logits.dtype) * real
        noise = (noise - noise.sum(dim=2, keepdim=True) / real.sum(dim=1, keepdim=True)) * real

        drawn = logits.detach() + noise
        log_score = (decisions.targets * log_probabilities(drawn).clamp(min=-9.21)).sum(dim=2)
        rewards = log_score - (0.75 * Spherical() + RankedProbability())(drawn, decisions)
        centred = rewards - rewards.mean(dim=0)
        advantages = centred / (centred.std() + 1e-6)

        mean = logits.masked_fill(~real, 0)
        return (advantages * (mean.detach() + noise - mean).square().sum(dim=2)).mean(dim=0) / (2 * sigma**2)


LOSSES: dict[str, Callable[[], Loss]] = {
    "log": LogLoss,
    "brier": Brier,
    "spherical": Spherical,
    "ranked": RankedProbability,
    "reinforce": Reinforce,
    "exact": ExactReinforce,
    "gaussian": GaussianLogits,
}


def parse_loss(loss: str | Loss) -> Loss:
    """A loss from a sum of names, such as "log + 0.5 * brier"."""
    if not isinstance(loss, str):
        return loss
    terms = []
    for term in loss.split("+"):
        match = re.fullmatch(r"\s*(?:(\d*\.?\d+)\s*\*\s*)?(\w+)\s*", term)
        if not match or match[2] not in LOSSES:
            raise ValueError(f"cannot read the loss {loss!r}; add up any of {', '.join(LOSSES)}: 'log + 0.5 * brier'")
        terms.append(float(match[1]) * LOSSES[match[2]]() if match[1] else LOSSES[match[2]]())
    return reduce(add, terms)
