"""The real releases against the figures that their publishers give. Opt in with, for example:

    OPENJEV_RELEASES=bert4jev,laya pytest tests/test_released.py

The names are openjev-4b (8.4 GB), bert4jev, laya, clef-flash (9B parameters) and clef (27B).
"""

import os

import pytest
import tiny

import openjev
from openjev import Choice

pytestmark = pytest.mark.hub


def needs(release):
    wanted = os.environ.get("OPENJEV_RELEASES", "").split(",")
    return pytest.mark.skipif(release not in wanted, reason=f"set OPENJEV_RELEASES={release} to download it")


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


@needs("openjev-4b")
def test_openjev_4b_gives_its_published_output():
    model = openjev.load("shenjunhao/OpenJev-4B", dtype="bfloat16")
    assert (size(model.backbone), size(model.decision_head)) == (4_205_751_296, 9_451_520)
    state = (
        "The customer reports that a card payment appears twice on their statement. "
        "They recognize the merchant and made only one purchase."
    )
    options = {
        "Duplicate payment": "The same purchase has been charged more than once.",
        "Unrecognized payment": "The customer does not recognize the merchant or purchase.",
        "Card delivery": "The customer is waiting for a physical card.",
    }
    found = tiny.probabilities(model.decide(state, [Choice("Which team should handle this request?", options)]))
    # Published from bfloat16, whose rounding moves logits, and so moves small probabilities by a factor.
    assert found == pytest.approx([0.9999814629554749, 1.748267823131755e-05, 1.0590606507321354e-06], rel=0.3)


@needs("bert4jev")
@pytest.mark.parametrize("name", ["ukung/bert4jev", "com-kotobalabs/open-jev-deberta-v3-large"])
def test_bert4jev_gives_the_output_on_its_card(name):
    model = openjev.load(name, dtype="float32")
    assert (size(model.backbone), size(model.decision_head)) == (434_012_160, 3_147_777)
    state = "My running shoes arrived in the wrong size. Can I swap them for a size 10?"
    answers = model.decide(state, [Choice("Which team should handle this?", ["returns", "shipping", "billing"])])
    assert tiny.probabilities(answers) == pytest.approx([0.8413, 0.0976, 0.0611], abs=5e-3)  # The card used float16.


@needs("laya")
@pytest.mark.parametrize("subfolder", [None, "multilingual", "typed-decisions"])
def test_laya_answers_as_its_own_package_does(subfolder):
    laya = pytest.importorskip("laya")
    model = openjev.load("convaiinnovations/laya", subfolder=subfolder, dtype="float32", device="cpu")
    theirs = laya.load("convaiinnovations/laya", subfolder=subfolder, device="cpu").system_one(**tiny.REQUEST)
    expected = tiny.probabilities(theirs["answers"])
    assert tiny.probabilities(model.decide(**tiny.REQUEST)) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(name)) for name in ("clef-flash", "clef")])
def test_clef_loads_and_routes_a_plain_case(name):
    model = openjev.load(f"Cloudflare/{name}", dtype="bfloat16")
    head = model.decision_head
    assert len(head.state_dict()) == 122
    if name == "clef":
        assert [head.prior_logit_scale, head.joint_logit_scale, head.residual_gate] == [2.296875, 2.296875, -2.0]
    assert model.decide(**tiny.REQUEST)["team"]["choice"] == "billing"
