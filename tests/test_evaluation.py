import json
import math
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import tiny
from scripted import Scripted, draw, example, planted
from sklearn import metrics
from transformers import EvalPrediction

import openjev
from openjev.cli import main
from openjev.evaluation import METRIC_PATH, compute_metrics, write_report

HOSTILE = "<script>alert(1)</script> [bold]x[/] \x1b[2J {{ 7 * 7 }}"


@pytest.fixture
def random():
    return np.random.default_rng(0)


def saying(p, label, **settings):
    return example(np.log(p).tolist(), label, **settings)


def test_metrics_agree_with_scikit_learn_and_plain_loops(random):
    _, p, labels = draw(random, 500, width=4)
    model = Scripted(temperatures={"default": 2.0})
    result = openjev.evaluate(model, [saying(row**2, int(label)) for row, label in zip(p, labels, strict=True)])
    assert result["accuracy"] == pytest.approx(metrics.accuracy_score(labels, p.argmax(axis=1)))
    assert result["brier"] == pytest.approx(metrics.brier_score_loss(labels, p))
    assert result["log_loss"] == pytest.approx(metrics.log_loss(labels, p))
    sharp = p**2 / (p**2).sum(axis=1, keepdims=True)
    assert result["raw"]["log_loss"] == pytest.approx(metrics.log_loss(labels, sharp))

    top, right = p.max(axis=1), p.argmax(axis=1) == labels
    bins = [(k / 15 < top) & (top <= (k + 1) / 15) for k in range(15)]
    assert result["ece"] == pytest.approx(sum(abs(top[own].sum() - right[own].sum()) for own in bins) / 500)
    assert result["aurc"] == pytest.approx(np.mean([1 - right[top >= least].mean() for least in top]))
    row = next(row for row in result["thresholds"] if row["threshold"] == 0.8)
    assert (row["coverage"], row["error"]) == pytest.approx(((top >= 0.8).mean(), 1 - right[top >= 0.8].mean()))
    matrix = metrics.confusion_matrix(labels, p.argmax(axis=1))
    assert all(matrix[int(row["label"]), int(row["answer"])] == row["count"] for row in result["confusions"])
    assert result["mistakes"][0]["probability"] == pytest.approx(top[~right].max())
    assert model.asked == 500


def test_a_worked_example_with_a_soft_score():
    rows = [saying([0.2, 0.5, 0.3], 2, kind="score", target=[0.0, 0.4, 0.6]), saying([0.9, 0.1], 0)]
    result = openjev.evaluate(Scripted(), rows)
    expected = {
        "accuracy": 0.5,
        "hard_accuracy": 1.0,
        "brier": (0.04 + 0.01 + 0.09 + 0.02) / 2,
        "log_loss": -(0.4 * math.log(0.5) + 0.6 * math.log(0.3) + math.log(0.9)) / 2,
        "ece": (0.1 + 0.1) / 2,
        "aurc": (0 + 0.5) / 2,
        "rps": (0.2**2 + 0.3**2) / 2,
        "level_error": 1.6 - 1.1,
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected)


def test_failures_are_wrong_and_counted():
    good = saying([0.9, 0.1], 0)
    refused = replace(good, request=replace(good.request, state="too long"), place="rows.csv line 3")
    result = openjev.evaluate(Scripted(), [good, refused, example([math.inf, 0.0], 0), good])
    assert (result["accuracy"], result["failed"], result["thresholds"][0]["coverage"]) == (0.5, 2, 0.5)
    assert result["brier"] == pytest.approx((0.02 + 0.5) / 2)
    assert result["failures"][0] == {"place": "rows.csv line 3", "question": "q0", "reason": "the state is too long"}
    assert openjev.evaluate(Scripted(), [refused])["accuracy"] == 0
    json.dumps(result, allow_nan=False)


def test_the_prior_follows_names_and_gives_away_no_lone_label():
    def row(options, label):
        return {"state": "s", "questions": {"q": openjev.Choice("Which?", options)}, "answers": {"q": label}}

    model = Scripted(lambda state, question: [0.0, 0.0])
    rows = [row(["a", "b"][:: 1 if k % 2 else -1], "a" if k < 7 else "b") for k in range(10)]
    prior = openjev.evaluate(model, rows)["prior"]
    assert (prior["accuracy"], prior["brier"], prior["ece"]) == pytest.approx((0.7, 0.42, 0))
    assert openjev.evaluate(model, [row([f"a{k}", "b"], "b") for k in range(30)])["prior"]["brier"] == 0.5


@pytest.mark.parametrize("count", [400, 5000])
def test_intervals_have_the_binomial_width_and_count_cases(count):
    for copies in (1, 4):
        rows = [saying([0.7, 0.3], int(k % 10 > 6), copies=copies) for k in range(count)]
        low, high = openjev.evaluate(Scripted(), rows, by=[])["intervals"]["accuracy"]
        assert low < 0.7 < high
        assert high - low == pytest.approx(2 * 1.96 * math.sqrt(0.21 / count), rel=0.15)


def test_a_paired_interval_sees_what_separate_ones_miss(random):
    rows, rival = planted(random, 600), Scripted(temperatures={"default": 0.6})
    result = openjev.evaluate(Scripted(), rows, against=rival)
    assert result["difference"]["log_loss"] == pytest.approx(result["log_loss"] - result["against"]["log_loss"])
    assert result["intervals"]["log_loss"][1] > result["against"]["intervals"]["log_loss"][0]
    assert result["difference"]["intervals"]["log_loss"][1] < 0
    assert result["difference"]["intervals"]["accuracy"] == [0, 0]
    assert rival.asked == 600


def test_a_breakdown_equals_scoring_each_group_alone(random):
    first, second = planted(random, 40, source="x", shop=1), planted(random, 30, kind="score", source="y")
    model = Scripted()
    result = openjev.evaluate(model, first + second, by=["source", "shop", "type"])
    assert model.asked == 70
    assert result["by"]["source"]["y"]["rps"] == pytest.approx(openjev.evaluate(model, second)["rps"])
    assert result["by"]["source"]["x"] == result["by"]["shop"]["1"] == result["by"]["type"]["choice"]
    assert list(openjev.evaluate(model, first + second)["by"]) == ["source"]
    with pytest.raises(ValueError, match="no column 'colour'"):
        openjev.evaluate(model, first, by="colour")


def test_the_models_own_abstention_and_sets_are_scored():
    model = Scripted(thresholds={"default": 0.75}, set_thresholds={"default": 0.25})
    result = openjev.evaluate(model, [saying([0.9, 0.1], 0), saying([0.8, 0.2], 1), saying([0.6, 0.4], 1)])
    assert result["abstention"] == pytest.approx({"accepted": 2, "coverage": 2 / 3, "error": 0.5})
    assert result["prediction_sets"] == pytest.approx({"coverage": 2 / 3, "mean_size": 4 / 3})


def test_mmdm_rows_are_scored_by_its_rules():
    def row(logits, gold, semantics):
        return {
            "state": json.dumps(logits),
            "question": "Which?",
            "task": "multichoice" if semantics == "set_hard" else "choice",
            "options": [{"id": f"o{k}", "name": "same", "criteria": str(k)} for k in range(3)],
            "gold": gold,
            "label_semantics": semantics,
            "correct_option_ids": [f"o{k}" for k in range(3) if gold[k]],
        }

    rows = [
        row([2, 1, 0], [0.5, 0.5, 0], "set_hard"),
        row([2, 0, 1], [0.5, 0.5, 0], "set_hard"),
        row([1, 1, 0], [1, 0, 0], "categorical_hard"),
        row([3, 0, 0], [0.6, 0.3, 0.1], "categorical_soft"),
    ]
    result = openjev.evaluate(Scripted(lambda state, question: json.loads(state)), rows)
    assert (result["hard_accuracy"], result["accuracy"]) == pytest.approx((1 / 3, 3 / 4))


@pytest.mark.parametrize(("logit_padding", "label_padding"), [(-math.inf, 0), (-100, -100)])
def test_the_trainer_gets_the_same_metrics(random, logit_padding, label_padding):
    rows = planted(random, 30, width=2) + planted(random, 30, width=5, kind="score")
    logits, labels = np.full((60, 5), logit_padding, float), np.full((60, 5), label_padding, float)
    for index, row in enumerate(rows):
        width = len(row.targets[0])
        logits[index, :width], labels[index, :width] = row.request.state["q0"], row.targets[0]
    found = compute_metrics(EvalPrediction(logits, (labels, np.repeat([0, 1], 30))))
    expected = openjev.evaluate(Scripted(), rows)
    assert found == pytest.approx({name: expected[name] for name in expected["intervals"]})
    assert compute_metrics(EvalPrediction(logits, labels.argmax(axis=1)))["brier"] == pytest.approx(found["brier"])


def test_the_evaluate_library_loads_the_metrics(tmp_path):
    import evaluate

    module = evaluate.load(METRIC_PATH, cache_dir=str(tmp_path))
    predictions = [[0.9, 0.1], [0.2, 0.5, 0.3]]
    hard = module.compute(predictions=predictions, references=[0, 2])
    assert (hard["accuracy"], hard["brier"]) == pytest.approx((0.5, (0.02 + 0.78) / 2))
    soft = module.compute(predictions=predictions, references=[[1, 0], [0, 0.4, 0.6]], types=["noul", "score"])
    assert (soft["brier"], soft["level_error"]) == pytest.approx((0.08, 0.5))
    with pytest.raises(ValueError, match="not logits"):
        module.compute(predictions=[[2.0, -1.0]], references=[0])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_keeps_text_as_text(tmp_path):
    question = {HOSTILE: openjev.Choice(HOSTILE, ["fine", HOSTILE])}
    rows = [{"state": HOSTILE, "questions": question, "answers": {HOSTILE: HOSTILE}, "source": HOSTILE}]
    result = openjev.evaluate(Scripted(lambda state, question: [1.0, 0.0]), rows, by="source")
    write_report(result, tmp_path / "report.html", HOSTILE)
    page = Page(tmp_path / "report.html")
    assert page.text.count(HOSTILE) == 8  # Twice the title, a group, twice in a confusion and thrice in a mistake.
    assert page.tags.count("svg") == 2
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}


def test_the_command_scores_what_decide_returns(tmp_path, capsys):
    model, data, folder = tiny.model(), tmp_path / "rows.jsonl", str(tmp_path / "model")
    model.config.calibration = {"temperatures": {"noul": 0.3}}
    model.save_pretrained(folder)
    questions = {"refund": tiny.QUESTIONS["refund"]}
    rows = [
        {"state": f"order {k}", "questions": questions, "answers": {"refund": k < 3}, "source": HOSTILE * (k % 2)}
        for k in range(8)
    ]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main(["evaluate", str(data), "--model", folder, "--json"]) == 0
    p = [answers["refund"]["noul"] for answers in model.decide_batch(rows)]
    expected = metrics.log_loss([k < 3 for k in range(8)], p)
    assert json.loads(capsys.readouterr().out)["log_loss"] == pytest.approx(expected, abs=1e-5)

    report = tmp_path / "out.html"
    assert main(["evaluate", str(data), "--model", folder, "--against", folder, "--report", str(report)]) == 0
    printed = capsys.readouterr().out
    assert f"{expected:.3f}" in printed
    assert "\x1b[2J" not in printed
    assert "Paired difference" in Page(report).text
    assert main(["evaluate", str(data), "--model", folder, "--report", str(data)]) == 1
