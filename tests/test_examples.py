"""The three jobs in examples/ run from start to finish on tiny models."""

import csv
import json
from importlib import import_module
from pathlib import Path

import pytest
import tiny
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import openjev

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)


def ticket_tokenizer():
    """Whole words, which make the rows short and quick to learn."""
    words = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = [(EXAMPLES / name).read_text() for name in ("make_tickets.py", "teams.json")]
    words.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=["[PAD]", "[UNK]"], show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]")


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_tickets_are_routed_within_the_target_and_vague_ones_go_to_a_person():
    model = tiny.model()
    model.tokenizer = ticket_tokenizer()
    model.save_pretrained("start")
    import_module("route_tickets").main(["--model", "start", "--output", "out"])

    teams = {row["text"]: row["team"] for row in read_csv("out/tickets.csv")}
    rows, vague = read_csv("out/routed.csv"), import_module("make_tickets").VAGUE
    right = [row["send_to"] == teams[row["text"]] for row in rows if row["send_to"] != "a person"]
    passed_on = [row["send_to"] == "a person" for row in rows if any(words in row["text"] for words in vague)]
    assert len(right) > len(rows) / 3 and sum(right) >= 0.98 * len(right)
    assert sum(passed_on) > 0.7 * len(passed_on)
    assert openjev.load("out/model").config.calibration["fitted"]["held_out"]["choice"]["error_bound"] <= 0.02


def test_too_few_tickets_are_not_routed(tmp_path):
    tiny.model(tiny.publish(tmp_path / "backbone", nli=True)).save_pretrained("start", thin=True)
    import_module("make_tickets").make_tickets(Path("few.csv"), 40)
    with pytest.raises(SystemExit, match=r"Nothing was routed.*It takes 149 accepted answers"):
        import_module("route_tickets").main(["few.csv", "--model", "start", "--output", "out", "--epochs", "1"])
    assert [path.name for path in Path("out").iterdir()] == ["uncalibrated"]
    assert openjev.load("out/uncalibrated").loaded_thin


def test_answers_are_graded_and_two_models_compared(capsys):
    example, pair = import_module("grade_answers"), {"one": tiny.model(), "two": tiny.model(seed=1)}
    rows, accuracies = read_csv(EXAMPLES / "answers.csv"), []
    states = [{name: row[name] for name in ("question", "reference", "answer")} for row in rows]
    for name, model in pair.items():
        model.save_pretrained(name)
        results, right = model.decide_batch({"state": state, "questions": example.RUBRIC} for state in states), 0
        for row, answers in zip(rows, results, strict=True):
            shares, legend = answers["grade"]["probabilities"], answers["grade"]["legend"]
            right += legend[max(shares, key=shares.get)] == row["grade"]
            right += (answers["on_topic"]["noul"] > 0.5) == (row["on_topic"] == "yes")
        accuracies.append(f"{right / (2 * len(rows)):.2f}")

    example.main(["--model", "one", "--against", "two", "--output", "out"])
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == ["accuracy", *accuracies]
    expected = pair["one"].decide(states[-1], example.RUBRIC)["grade"]["score"]
    assert float(read_csv("out/grades.csv")[-1]["grade"]) == pytest.approx(expected, abs=1e-5)
    assert Path("out/report.html").exists()


def test_a_tuned_causal_model_answers_alike_in_another_process(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    ticket_tokenizer().save_pretrained(tiny.publish(tmp_path / "backbone", "llama"))
    import_module("tune_causal").main(["--model", "backbone", "--steps", "2", "--output", "out"])
    elsewhere = json.loads(capfd.readouterr().out.splitlines()[-1])

    model, questions = openjev.load("out/model"), json.loads((EXAMPLES / "teams.json").read_text())
    here = model.decide("My parcel is a week late.", questions)["team"]["probabilities"]
    assert elsewhere["probabilities"] == pytest.approx(here, abs=1e-5)
    assert len(set(here.values())) > 1  # A fresh head scores every option alike.
    assert model.config.calibration["temperatures"]
