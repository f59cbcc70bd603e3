"""The weights in `hub_repo/`, over their real backbone."""

import re

import pytest
from test_docs import BLOCK, ROOT

import openjev
from openjev import Choice, Noul

pytestmark = pytest.mark.hub


def test_the_readme_shows_its_real_output(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    [example] = BLOCK.findall((ROOT / "README.md").read_text())
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print.*  # (.*)", example, re.MULTILINE)


@pytest.mark.parametrize(("edition", "billing", "refund"), [("edition-0", 0.808, 0.997), ("edition-1", 0.996, 0.996)])
def test_an_earlier_edition_answers_as_it_did_when_released(edition, billing, refund):
    teams = {"billing": "Charges and refunds", "shipping": "Late or lost parcels"}
    answers = openjev.load(revision=edition, dtype="float32").decide(
        "I was charged twice for my order and I want my money back!",
        [Choice("Which team should handle this?", teams), Noul("The customer wants a refund.")],
    )
    assert [answers[0]["probabilities"]["billing"], answers[1]["noul"]] == pytest.approx([billing, refund], abs=1e-3)
