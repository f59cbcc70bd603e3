import json
import math
from dataclasses import replace

import numpy as np
import pytest
import tiny
from scipy.special import softmax
from scipy.stats import binom, binomtest
from scripted import Scripted, draw, example, planted

import openjev
from openjev.calibration_openjev import Calibration
from openjev.cli import main
from openjev.evaluation import least_cost_action
from openjev.evaluation.guarantees import error_bound, fit_set_threshold, independent_sample
from openjev.evaluation.overlap import record_training

CHOICE = {"type": "choice", "criteria": ["0", "1", "2"]}
COSTS = {"pay": {"false": 0, "true": 100}, "review": {"false": 5, "true": 5}}


@pytest.fixture
def random():
    return np.random.default_rng(0)


def answer(model, logits, question=CHOICE):
    return model.decide({"q0": list(logits)}, {"q0": question})["q0"]


@pytest.mark.parametrize("temperature", [0.3, 1.0, 4.0])
def test_a_planted_temperature_is_recovered(random, temperature):
    model = Scripted()
    result = openjev.calibrate(model, planted(random, 4000, temperature))
    assert model.config.calibration["temperatures"]["choice"] == pytest.approx(temperature, rel=0.06)
    assert result["after"]["log_loss"] <= result["before"]["log_loss"]
    assert model.asked == 4000


def test_soft_targets_are_fitted_rather_than_their_majorities(random):
    logits, p, _ = draw(random, 300)
    rows = [example((3 * z).tolist(), int(t.argmax()), target=t.tolist()) for z, t in zip(logits, p, strict=True)]
    assert openjev.calibrate(Scripted(), rows)["calibration"]["temperatures"]["choice"] == pytest.approx(3, rel=0.02)


def test_each_bucket_gets_its_own_temperature_unless_it_is_thin(random):
    rows = planted(random, 1500, 0.5, width=2) + planted(random, 1500, 3.0, width=8) + planted(random, 20, width=12)
    rows += planted(random, 5, kind="score", copies=40)
    fitted = openjev.calibrate(Scripted(), rows)["calibration"]
    assert set(fitted["temperatures"]) == {"default", "choice", "choice:2", "choice:6-10"}
    calibration = Calibration(**fitted)
    assert calibration.temperature("choice", 2) == pytest.approx(0.5, rel=0.15)
    assert calibration.temperature("choice", 8) == pytest.approx(3.0, rel=0.15)
    assert calibration.temperature("choice", 12) == fitted["temperatures"]["choice"]
    assert calibration.temperature("score", 3) == fitted["temperatures"]["default"]


@pytest.mark.parametrize(("label", "least", "most"), [(0, 0.4, 1.0), (1, 1.0, 10.0)])
def test_a_few_rows_that_all_agree_leave_the_temperature_sane(label, least, most):
    fitted = openjev.calibrate(Scripted(), [example([2.0, 0.0], label)] * 3)["calibration"]
    assert least < fitted["temperatures"]["default"] < most


def test_calibrating_again_keeps_costs_and_unseen_types_but_no_stale_guarantee(random):
    model = Scripted(temperatures={"score:3-5": 1.7, "choice:2": 9.0}, thresholds={"default": 0.9}, costs={"x": COSTS})
    result = openjev.calibrate(model, planted(random, 50))
    fitted = model.config.calibration
    assert fitted["temperatures"]["score:3-5"] == 1.7
    assert "choice:2" not in fitted["temperatures"]
    assert fitted["costs"] == {"x": COSTS}
    assert "thresholds" not in fitted
    assert "abstention" in result["notes"][0]


def test_binning_mends_what_no_temperature_can(random):
    def rows(count):
        margins = random.uniform(0.1, 4, count)
        wrong = random.random(count) > np.where(margins > 2, 0.6, 0.9)
        return [example([margin, 0.0], int(label)) for margin, label in zip(margins.tolist(), wrong, strict=True)]

    fit, test, scaled, binned = rows(3000), rows(3000), Scripted(), Scripted()
    openjev.calibrate(scaled, fit)
    openjev.calibrate(binned, fit, binning=True)
    assert openjev.evaluate(binned, test)["ece"] < 0.04 < 0.1 < openjev.evaluate(scaled, test)["ece"]
    assert "not binned" in openjev.calibrate(Scripted(), fit[:50], binning=True)["notes"][0]


@pytest.mark.parametrize("value", [0.01, 0.4, 0.999])
def test_binning_keeps_a_distribution_and_the_order_of_the_options(random, value):
    calibration = Calibration(binning={"default": {"edges": [], "values": [value]}})
    for logits in random.normal(0, 2, (200, 5)).tolist():
        p = calibration.probabilities("choice", logits)
        assert sum(p) == pytest.approx(1)
        assert max(p) == pytest.approx(max(value, 0.2), abs=1e-5)
        assert np.argsort(p).tolist() == np.argsort(logits).tolist()
    assert calibration.probabilities("choice", [0.0]) == [1.0]
    assert calibration.probabilities("choice", [0.0, 0.0]) == [0.5, 0.5]


def test_abstention_sets_and_actions_add_fields_and_change_nothing_else():
    logits = np.log([0.3, 0.6, 0.1]).tolist()
    costs = {"act": {"0": 10, "1": 0, "2": 10}, "ask": {"0": 1, "1": 1, "2": 1}}
    model = Scripted(thresholds={"default": 0.7}, set_thresholds={"choice": 0.2}, costs={"q0": costs})
    assert answer(model, logits) == answer(Scripted(), logits) | {
        "abstained": True,
        "prediction_set": ["1", "0"],
        "action": "ask",
        "expected_costs": pytest.approx({"act": 4, "ask": 1}),
    }
    sure = answer(model, [0, 9, 0])
    assert (sure["abstained"], sure["prediction_set"], sure["action"]) == (False, ["1"], "act")
    assert "action" not in answer(model, [0, 9], {"type": "choice", "criteria": ["a", "b"]})


def test_a_noul_abstains_on_its_likelier_side():
    model, noul = Scripted(thresholds={"noul": 0.8}), {"type": "noul", "instructions": "Fraud?"}
    assert [answer(model, [0, z], noul)["abstained"] for z in (-3, 0.5, 3)] == [False, True, False]
    assert least_cost_action({"type": "noul", "noul": 0.04}, COSTS)["action"] == "pay"
    assert least_cost_action({"type": "noul", "noul": 0.06}, COSTS)["action"] == "review"


def test_the_error_bound_is_the_exact_binomial_one():
    for errors, accepted in ((0, 59), (7, 200), (5, 5)):
        expected = binomtest(errors, accepted, alternative="less").proportion_ci(0.95).high
        assert error_bound(np.array(errors), np.array(accepted), 0.05) == pytest.approx(expected)
    assert error_bound(np.array(0), np.array(0), 0.05) == 1


def supported(rows, **settings):
    """The calibration, or None if the rows were said not to support the target."""
    try:
        return openjev.calibrate(Scripted(), rows, **settings)["calibration"]
    except ValueError as error:
        assert "cannot support" in str(error)
        return None


def test_a_target_just_out_of_reach_is_claimed_no_more_often_than_the_confidence_allows(random):
    def rows():  # Every threshold has the same error, so each one tested is another chance of a false claim.
        cases = zip(random.uniform(0.1, 5, 200).tolist(), random.random(200) < 0.201, strict=True)
        return [example([margin, 0.0], int(wrong)) for margin, wrong in cases]

    claims = sum(supported(rows(), target_error=0.2, confidence=0.8) is not None for _ in range(150))
    assert 0 < claims <= 0.2 * 150


@pytest.mark.parametrize("copies", [1, 4])
def test_the_error_guarantee_and_the_coverage_hold_even_when_questions_are_correlated(random, copies):
    logits, p, _ = draw(random, 40_000, spread=3.0)
    trials, risks, accepted, coverages = 60, [], [], []
    for seed in range(trials):
        rows = planted(random, 400, 2.0, spread=3.0, copies=copies)
        settings = {"target_error": 0.1, "confidence": 0.8, "coverage": 0.9, "seed": seed}
        if not (fitted := supported(rows, **settings)):
            continue
        given = softmax(2 * logits / fitted["temperatures"]["choice"], axis=1)
        kept = given.max(axis=1) >= fitted["thresholds"]["choice"]
        risks.append(1 - p.max(axis=1)[kept].mean())
        accepted.append(kept.mean())
        coverages.append((p * (given >= fitted["set_thresholds"]["choice"])).sum(axis=1).mean())
    assert sum(risk > 0.1 for risk in risks) <= binom.ppf(0.95, trials, 0.2)
    assert sum(accepted) / trials > 0.55  # Abstaining on nearly everything would keep the guarantee too.
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.008)


def test_every_question_is_as_likely_to_be_drawn_and_no_case_twice(random):
    cases = np.array([0, 1, 1, 1, 2, 2])
    samples = [independent_sample(cases.tolist(), random) for _ in range(3000)]
    assert all(len(set(cases[sample])) == len(sample) for sample in samples)
    assert np.bincount(np.concatenate(samples)) / 3000 == pytest.approx([1 / 3] * 6, abs=0.03)


def test_a_set_threshold_is_the_conformal_order_statistic():
    assert fit_set_threshold([k / 20 for k in range(19, 0, -1)], 0.9) == 0.1
    assert fit_set_threshold([0.5] * 9, 0.9) == 0.5
    assert fit_set_threshold([0.5] * 8, 0.9) == 0


@pytest.mark.parametrize("grouped", [False, True])
def test_too_few_cases_support_no_target_however_many_questions_they_hold(grouped):
    if grouped:
        rows, case = [example([5.0 + k / 99, 0.0], 0, user=k % 20) for k in range(600)], "user"
    else:
        rows, case = [example([5.0 + k, 0.0], 0, copies=30) for k in range(20)], None
    model = Scripted(temperatures={"default": 2.0})
    with pytest.raises(ValueError, match=r"cannot support a target error of 5% .* takes 59 accepted"):
        openjev.calibrate(model, rows, target_error=0.05, case=case)
    assert model.config.calibration == {"temperatures": {"default": 2.0}}


def test_rows_that_ask_different_things_of_one_state_are_one_case():
    both = example([1.0, 0.0], 0, copies=2)
    first, second = both.request.questions
    questions = (first, replace(second, instructions="And this?"), first)
    rows = [
        replace(both, request=replace(both.request, questions=(question,)), targets=both.targets[:1], answers=(0,))
        for question in questions
    ]
    assert openjev.calibrate(Scripted(), rows)["calibration"]["fitted"] == {"questions": 3, "cases": 2}


def test_a_type_without_evidence_always_abstains_and_that_is_said(random):
    model = Scripted()
    rows = planted(random, 1000, spread=5.0) + planted(random, 10, kind="score")
    notes = " ".join(openjev.calibrate(model, rows, target_error=0.1, coverage=0.9)["notes"])
    assert "cannot support" in notes
    assert "score and noul questions will always abstain" in notes
    assert not answer(model, [99, 0, 0])["abstained"]
    score = answer(model, [99, 0, 0], CHOICE | {"type": "score"})
    assert (score["abstained"], score["prediction_set"]) == (True, ["0", "1", "2"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threshold": 80}, "from 0 to 1"),
        ({"target_error": 0}, "above 0"),
        ({"coverage": math.nan}, "above 0"),
        ({"threshold": 0.5, "target_error": 0.1}, "not both"),
        ({"costs": {"other": COSTS}}, "the examples ask"),
        ({"costs": {"q0": COSTS}}, "one cost for each"),
        ({"costs": {"q0": {"act": {"0": 1, "1": "2"}}}}, "finite numbers"),
        ({"case": "user"}, "row 0: the column 'user'"),
    ],
)
def test_bad_settings_are_refused_before_the_model_runs(settings, message):
    model = Scripted()
    with pytest.raises(ValueError, match=message):
        openjev.calibrate(model, [example([1.0, 0.0], 0)], **settings)
    assert model.asked == 0


def test_rows_that_the_model_was_trained_on_are_left_out_in_any_order(random):
    model, rows, others = Scripted(), planted(random, 30), planted(random, 8)
    record_training(model, rows, held_out=rows[20:])
    record_training(model, others, held_out=[])
    result = openjev.calibrate(model, rows[::-1])
    assert result["calibration"] == openjev.calibrate(Scripted(), rows[20:])["calibration"]
    assert "only the 10 rows held out" in result["notes"][0]
    assert openjev.calibrate(model, planted(random, 30))["notes"] == []
    with pytest.raises(ValueError, match="trained on all of these rows"):
        openjev.calibrate(model, others)


def test_unanswered_rows_are_named(random):
    broken = example([math.nan, 0.0], 0)
    result = openjev.calibrate(Scripted(), [*planted(random, 9), broken])
    assert result["failed"] == 1
    assert "row 9" in result["notes"][0]
    with pytest.raises(ValueError, match="answered none"):
        openjev.calibrate(Scripted(), [broken])


def test_calibrating_in_half_precision_saves_the_weights_as_they_were(tmp_path):
    source, output, data = tmp_path / "model", tmp_path / "calibrated", tmp_path / "rows.csv"
    tiny.model().save_pretrained(source)
    data.write_text("text,label\n" + "".join(f"order {k},{'ab'[k % 3 == 0]}\n" for k in range(40)))
    assert main(["calibrate", str(data), "--model", str(source), "--output", str(output), "--dtype", "bfloat16"]) == 0
    assert (output / "model.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()
    assert openjev.load(output).config.calibration["temperatures"]


@pytest.mark.parametrize("thin", [False, True])
def test_the_command_saves_a_calibration_that_is_applied_on_load(tmp_path, capsys, thin):
    source, output, data = tmp_path / "model", tmp_path / "calibrated", tmp_path / "rows.csv"
    tiny.model(tiny.publish(tmp_path / "base", "llama")).save_pretrained(source, thin=thin)
    data.write_text("text,label\n" + "".join(f"order {k},{'ab'[k % 3 == 0]}\n" for k in range(40)))
    (tmp_path / "costs.json").write_text(json.dumps({"label": {"go": {"a": 0, "b": 1}}}))
    command = ["calibrate", str(data), "--model", str(source), "--output", str(output), "--threshold", "1"]
    assert main([*command, "--coverage", "0.8", "--costs", str(tmp_path / "costs.json"), "--json"]) == 0
    temperature = json.loads(capsys.readouterr().out)["calibration"]["temperatures"]["default"]

    question = {"label": openjev.Choice("Which?", ["a", "b"])}
    raw, fitted = (openjev.load(folder).decide("order 7", question)["label"] for folder in (source, output))
    expected = softmax(np.log(tiny.probabilities([raw])) / temperature)
    assert tiny.probabilities([fitted]) == pytest.approx(expected, abs=1e-5)
    assert (fitted["abstained"], fitted["action"], fitted["prediction_set"][0]) == (True, "go", fitted["choice"])
    assert (output / "delta.safetensors").exists() == thin

    saved = (output / "config.json").read_text()
    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (output / "config.json").read_text() == saved
    assert main([*command, "--model", str(output), "--overwrite"]) == 0
    assert "Temperatures" in capsys.readouterr().out
    assert "prediction_set" not in openjev.load(output).decide("order 7", question)["label"]
