import json
import random

import pytest
import tiny
from scripted import Scripted

import openjev
from openjev.cli import main
from openjev.evaluation.probes import generated_probes
from openjev.questions_openjev import render

COLOURS = ["red", "green", "blue"]


def row(car, door, wording="car={} door={}", **columns):
    questions = {thing: openjev.Choice(thing, COLOURS) for thing in ("car", "door")}
    answers = {"car": car, "door": door}
    return {"state": wording.format(car, door), "questions": questions, "answers": answers, **columns}


ROWS = [row(car, door) for car in COLOURS for door in COLOURS if car != door]


def reader(state, question):
    found = [f"{question.instructions}={key}" in render(state) for key in question.keys]
    return [4.0 if key == "none of the above" else 8.0 * hit for key, hit in zip(question.keys, found, strict=True)]


def test_a_model_that_reads_passes_every_check():
    result = openjev.check(Scripted(reader), ROWS)
    assert result["flagged"] == []
    assert len(result["checks"]) == 7
    assert result["checks"]["options_permuted"]["largest_shift"] < 1e-9
    assert result["checks"]["options_permuted"]["accuracy_after"] == 1
    assert result["checks"]["state_removed"]["shift"] == pytest.approx(2 / 3, abs=0.001)
    assert result["checks"]["right_option_removed"]["followed"] == 1


def test_a_model_that_ignores_its_question_is_exposed():
    model = Scripted(lambda state, question: [8.0 * (f"car={key}" in state) for key in question.keys])
    result = openjev.check(model, ROWS)
    assert "question_swapped" in result["flagged"]
    assert result["checks"]["question_swapped"]["shift"] == 0
    assert not {"state_removed", "state_swapped", "options_permuted"} & set(result["flagged"])


def test_a_model_that_prefers_the_first_option_is_exposed():
    def rule(state, question):
        return [logit + 7.5 * (index == 0) for index, logit in enumerate(reader(state, question))]

    permuted = openjev.check(Scripted(rule), ROWS)["checks"]["options_permuted"]
    assert permuted["flagged"]
    assert permuted["first_option_gain"] > 0.2


def test_a_model_that_ignores_the_state_is_exposed():
    result = openjev.check(Scripted(lambda state, question: reader("car=red door=blue", question)), ROWS)
    assert result["flagged"] == ["state_removed", "state_swapped"]


def test_a_model_that_irrelevant_text_sways_is_exposed():
    result = openjev.check(Scripted(lambda state, question: reader(state[-20:], question)), ROWS)
    assert result["flagged"] == ["text_appended"]


@pytest.mark.parametrize("shape", [lambda text: {"note": text}, lambda text: [text]])
def test_appending_to_a_structured_state_loses_none_of_it(shape):
    rows = [own | {"state": shape(own["state"])} for own in ROWS]
    assert openjev.check(Scripted(reader), rows)["checks"]["text_appended"]["shift"] == 0


def test_the_users_pairs_are_paraphrases_or_contrasts_by_their_labels():
    rows = [
        row("red", "blue", pair="a"),
        row("red", "blue", "a {} car and a {} door", pair="a"),
        row("green", "red", pair="b"),
        row("blue", "red", pair="b"),
        row("blue", "green"),
    ]
    checks = openjev.check(Scripted(reader), rows, pairs="pair", limit=1)["checks"]
    assert (checks["paraphrase"]["questions"], checks["paraphrase"]["flagged"]) == (3, True)
    assert (checks["contrast"]["questions"], checks["contrast"]["followed"]) == (1, 1)
    blind = Scripted(lambda state, question: reader("car=green", question))
    assert "contrast" in openjev.check(blind, rows, pairs="pair")["flagged"]
    with pytest.raises(ValueError, match="no other row has 'b'"):
        openjev.check(blind, rows[:3], pairs="pair")
    with pytest.raises(ValueError, match="no row has a value"):
        openjev.check(blind, rows, pairs="twin")


def test_no_single_row_lends_its_state_to_all_the_others():
    rows = openjev.read_examples([{"text": f"ticket {number}", "label": "ab"[number % 2]} for number in range(40)])
    probes = generated_probes(dict(enumerate(rows)), random.Random(0))
    swaps = [(probe.row, probe.after.request.state) for probe in probes if probe.check == "state_swapped"]
    assert all(int(state.split()[1]) % 2 != row % 2 for row, state in swaps)
    assert len({state for _, state in swaps}) > 15


def test_refused_rows_are_counted():
    result = openjev.check(Scripted(reader), [*ROWS, ROWS[0] | {"state": "too long"}])
    assert result["failed"] >= 14
    assert result["failures"][0]["reason"] == "the state is too long"


def test_the_command_finds_a_branch_model_blind_to_order_and_to_other_questions(tmp_path, capsys):
    tiny.model().save_pretrained(tmp_path / "model")
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    command = ["check", str(tmp_path / "rows.json"), "--model", str(tmp_path / "model"), "--limit", "3"]
    assert main([*command, "--json"]) == 0
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert checks["options_permuted"]["largest_shift"] < 1e-4
    assert checks["question_added"]["largest_shift"] < 1e-4
    assert checks["state_removed"]["shift"] > 1e-3
    assert main(command) == 0
    assert "options permuted" in capsys.readouterr().out
