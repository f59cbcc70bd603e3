import json
import math
from pathlib import Path

import pytest
import torch

from openjev.training import (
    Brier,
    Decisions,
    ExactReinforce,
    GaussianLogits,
    LogLoss,
    RankedProbability,
    Reinforce,
    Spherical,
    parse_loss,
)
from openjev.training.collator import padded

GOLDEN = json.loads((Path(__file__).parent / "goldens" / "reinforce-a.json").read_text())
LOGITS = torch.tensor([[0.5, 0.25, 0.25, 0], [0.1, 0.2, 0.3, 0.4]]).log()
DECISIONS = Decisions(torch.tensor([[0.0, 1, 0, 0], [0.5, 0, 0, 0.5]]), ordered=torch.tensor([True, False]))


def gradient(loss, logits, decisions):
    logits = logits.clone().requires_grad_()
    return torch.autograd.grad(loss(logits, decisions).sum(), logits)[0]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (LogLoss(), [math.log(4), -math.log(0.04) / 2]),
        (Brier(), [0.875, 0.3]),
        (Spherical(), [1 - 0.25 / 0.375**0.5, 1 - 0.25 / 0.3**0.5]),
        (RankedProbability(), [(0.25 + 0.0625) / 2, 0]),
        (LogLoss() + 0.5 * Brier(), [math.log(4) + 0.4375, -math.log(0.04) / 2 + 0.15]),
        ((Brier() + RankedProbability()) * 2, [1.75 + 0.3125, 0.6]),
        (parse_loss("2 * brier + 2*ranked"), [1.75 + 0.3125, 0.6]),
    ],
    ids=repr,
)
def test_values(loss, expected):
    assert loss(LOGITS, DECISIONS).tolist() == pytest.approx(expected, abs=1e-6)
    assert gradient(loss, LOGITS, DECISIONS)[0, 3] == 0


@pytest.mark.parametrize("loss", [LogLoss(), Brier(), Spherical(), RankedProbability()], ids=repr)
def test_each_rule_is_proper(loss):
    truth = torch.tensor([0.6, 0.1, 0.3])
    outcomes = Decisions(torch.eye(3), ordered=torch.ones(3, dtype=torch.bool))
    assert (truth @ gradient(loss, truth.log().expand(3, 3), outcomes)).abs().max() < 1e-6
    least = truth @ loss(truth.log().expand(3, 3), outcomes)
    for logits in torch.randn(20, 3, generator=torch.Generator().manual_seed(0)):
        assert truth @ loss(logits.expand(3, 3), outcomes) > least


@pytest.mark.parametrize("text", ["", "logs", "log +", "log - brier", "brier * 2"])
def test_an_unreadable_loss_lists_the_names(text):
    with pytest.raises(ValueError, match="log, brier"):
        parse_loss(text)


def test_the_defaults_are_the_published_constants():
    loss = Reinforce()
    assert (loss.alpha, loss.exploration, loss.beta) == (GOLDEN["alpha"], GOLDEN["epsilon"], GOLDEN["kl_coefficient"])
    assert loss.actions == 16


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])
def test_reinforce_matches_the_golden_batches(case):
    logits = padded(case["logits"], -math.inf).requires_grad_()
    decisions = Decisions(None, reference=padded(case["reference_logits"], -math.inf))
    actions = torch.tensor(case["actions"])
    loss = Reinforce().given(logits, decisions, actions, actions == torch.tensor(case["outcome"])[:, None]).mean()
    loss.backward()
    assert loss.item() == pytest.approx(case["loss"], abs=1e-4)
    torch.testing.assert_close(logits.grad, padded(case["grad_logits"], 0.0), atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", GOLDEN["expectations"])
def test_the_sampled_gradient_has_the_mean_of_the_exact_one(case):
    def repeated(count):
        logits, reference = (padded([[*case[key], -math.inf]], 0) for key in ("logits", "reference_logits"))
        targets = padded([[*case["target"], 0]], 0)
        return logits.repeat(count, 1), Decisions(targets.repeat(count, 1), reference=reference.repeat(count, 1))

    expected = torch.tensor([*case["expected_grad_logits"], 0])
    torch.testing.assert_close(gradient(ExactReinforce(), *repeated(1))[0], expected, atol=1e-5, rtol=0)
    torch.manual_seed(0)
    samples = gradient(Reinforce(), *repeated(40_000))
    assert ((samples.mean(dim=0) - expected).abs() <= 4 * samples.std(dim=0) / 200).all()


def test_the_kl_term_needs_a_reference():
    with pytest.raises(ValueError, match="ReinforceCallback"):
        Reinforce()(LOGITS, DECISIONS)


def test_the_gaussian_update_against_a_plain_calculation():
    decisions, sigma = Decisions(DECISIONS.targets, DECISIONS.ordered, progress=0.5), 0.25
    torch.manual_seed(0)
    found = gradient(GaussianLogits(), LOGITS, decisions)
    torch.manual_seed(0)
    draws = sigma * torch.randn(4, 2, 4)

    rewards, noises = torch.zeros(4, 2), torch.zeros(4, 2, 4)
    for draw in range(4):
        for row, width in enumerate((3, 4)):
            noises[draw, row, :width] = noise = draws[draw, row, :width] - draws[draw, row, :width].mean()
            q, t = (LOGITS[row, :width] + noise).softmax(0), DECISIONS.targets[row, :width]
            ranked = (q.cumsum(0) - t.cumsum(0)).square().sum() / (width - 1) if row == 0 else 0
            rewards[draw, row] = t @ q.log() + 0.75 * (t @ q) / q.norm() - ranked
    centred = rewards - rewards.mean(0)
    expected = -((centred / (centred.std() + 1e-6))[..., None] * noises).mean(0) / sigma**2
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
