import copy
import itertools

import lessons
import pytest
import tiny
import torch
from lessons import PLAIN_STEPS, QUIET, StopAt, mixed, stepped_by_hand, trained, trainer, weights
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import Trainer, TrainerCallback, TrainingArguments

from openjev import OpenJevModel, RequestError, evaluate, load
from openjev.evaluation import compute_metrics
from openjev.training import DecisionCollator, DecisionTrainingArguments, Reinforce, ReinforceCallback, progress

ONE_STEP = {"max_steps": 1, "per_device_train_batch_size": 8, "disable_dropout": True, **PLAIN_STEPS}
CLOSE = {"atol": 1e-5, "rtol": 0}


def answers(model):
    return tiny.probabilities(model.decide(**tiny.REQUEST))


@pytest.mark.parametrize("backbone", ["llama", "deberta-v2", "qwen3_5_text"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "token_budget": 60},
        {"gradient_checkpointing": True},
    ],
    ids=["whole", "accumulated", "checkpointed"],
)
def test_a_step_is_that_of_the_weighted_mean_over_questions(tmp_path, backbone, settings):
    expected = stepped_by_hand(tiny.model(backbone), mixed())
    assert_close(trained(tmp_path, tiny.model(backbone), mixed(), **ONE_STEP | settings), expected, **CLOSE)


def test_label_smoothing_and_the_heads_own_rate(tmp_path):
    found = trained(tmp_path, tiny.model(), mixed(), **ONE_STEP, label_smoothing_factor=0.2, head_learning_rate=0.5)
    assert_close(found, stepped_by_hand(tiny.model(), mixed(), 0.2, (0.1, 0.5)), **CLOSE)


def test_a_stock_trainer_trains_with_the_collator(tmp_path):
    rows = [lessons.Example(row.request, row.targets, row.answers) for row in mixed()]
    model = tiny.model()
    args = TrainingArguments(tmp_path, max_steps=1, per_device_train_batch_size=8, **QUIET, **PLAIN_STEPS)
    Trainer(model, args, DecisionCollator(model), rows).train()
    assert_close(weights(model), stepped_by_hand(tiny.model(), rows), **CLOSE)


def test_a_state_runs_once_for_all_its_questions():
    model, row = tiny.model(), mixed()[2]
    (segments,) = DecisionCollator(model)([row])["batch"].passes
    assert sum(segment.parent is None for segment in segments) == 1 < len(row.targets)


@pytest.mark.parametrize(
    ("settings", "moves"),
    [
        ({"head_only": True}, lambda name: "decision_head" in name),
        ({"frozen_layers": 1}, lambda name: "decision_head" in name or "layers.1." in name),
        (
            {"frozen_layers": 0.5, "lora_rank": 2},
            lambda name: "to_save" in name or ("layers.1." in name and "lora" in name),
        ),
    ],
)
def test_only_what_is_asked_for_moves(tmp_path, settings, moves):
    run = trainer(tmp_path, tiny.model(), mixed(), max_steps=2, learning_rate=0.01, **settings)
    before = weights(run.model)
    run.train()
    moved = {name for name, weight in weights(run.model).items() if not weight.equal(before[name])}
    assert moved == set(filter(moves, before))


@pytest.mark.parametrize(
    ("backbone", "family"),
    [("deberta-v2", "entailment"), ("deberta-v2", "span"), ("modernbert", "marker"), ("gpt2", "branch")],
)
def test_other_families_learn(tmp_path, backbone, family):
    run = trainer(tmp_path, tiny.model(backbone, family), mixed(4), max_steps=12, learning_rate=1e-3, lora_rank=4)
    before = run.evaluate(mixed(4))["eval_loss"]
    run.train()
    assert run.augmentation.shuffle == (family in ("span", "marker"))
    assert run.evaluate(mixed(4))["eval_loss"] < before


@pytest.mark.parametrize("settings", [{}, {"bf16": True}, {"bf16": True, "lora_rank": 2}])
def test_a_float16_checkpoint_trains_in_float32(tmp_path, settings):
    run = trainer(tmp_path, tiny.model("deberta-v2", nli=True).half(), mixed(), max_steps=2, **settings)
    before = weights(run.model)
    run.train()
    moved = [weight for name, weight in weights(run.model).items() if not weight.equal(before[name])]
    assert len(moved) > 40
    assert all(weight.dtype == torch.float32 and weight.isfinite().all() for weight in moved)


@pytest.mark.parametrize(
    ("settings", "reinforce"),
    [
        ({"max_options": 3, "none_of_the_above": 0.5, "shuffle_options": True}, None),
        ({"lora_rank": 2, "gradient_accumulation_steps": 2}, None),
        ({}, {"replay": mixed(9)}),
        ({"max_options": 3, "shuffle_options": True}, {"start": 2}),
        ({"max_options": 3}, {"start": 6}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, settings, reinforce):
    def run(folder, *callbacks, resume=None):
        callbacks = [*callbacks, ReinforceCallback(**reinforce)] if reinforce else list(callbacks)
        common = {"max_steps": 8, "per_device_train_batch_size": 3, "learning_rate": 0.01, "head_learning_rate": 0.002}
        saving = {"save_strategy": "steps", "save_steps": 5, "warmup_steps": 2}
        model = tiny.model("deberta-v2")  # It has dropout.
        return trained(folder, model, mixed(12), callbacks=callbacks, resume=resume, **common, **saving, **settings)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "broken", StopAt(7))
    (tmp_path / "broken" / "checkpoint-7").mkdir()  # As a kill during a save leaves it.
    assert_close(run(tmp_path / "broken", resume=True), run(tmp_path / "whole"), atol=0, rtol=0)


class Rates(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        self.seen.append(optimizer.param_groups[0]["lr"])


def test_warm_up_wastes_no_step(tmp_path):
    settings = {"max_steps": 6, "warmup_steps": 4, "learning_rate": 0.004, "lr_scheduler_type": "constant_with_warmup"}
    trained(tmp_path, tiny.model(), mixed(1), callbacks=[rates := Rates()], **settings)
    assert rates.seen == pytest.approx([0.001, 0.002, 0.003, 0.004, 0.004, 0.004])


def test_a_time_budget_completes_the_schedule(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "monotonic", itertools.count(step=15).__next__)
    trained(tmp_path, tiny.model(), mixed(1), callbacks=[rates := Rates()], max_steps=999, max_minutes=1)
    assert rates.seen == pytest.approx([5e-5 * share for share in (1, 0.75, 0.5, 0.25)])


def test_evaluation_scores_every_question_on_all_its_options(tmp_path):
    model, rows = tiny.model(), mixed(7)
    settings = {"max_options": 2, "per_device_eval_batch_size": 3, "extra": {"compute_metrics": compute_metrics}}
    metrics = trainer(tmp_path, model, rows, **settings).evaluate(rows)
    found = [logits for row in model.predict([model.encode(row.request) for row in rows]) for logits in row]
    asked = [(row.weight, torch.tensor(target)) for row in rows for target in row.targets]
    pairs = [(weight, target, torch.tensor(logits)) for (weight, target), logits in zip(asked, found, strict=True)]
    loss = sum(-weight * target @ logits.log_softmax(0) for weight, target, logits in pairs) / sum(w for w, _ in asked)
    assert metrics["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert metrics["eval_accuracy"] == pytest.approx(sum(t.argmax() == z.argmax() for _, t, z in pairs) / len(pairs))


@pytest.mark.parametrize("attached", [False, True])
def test_a_users_own_adapter_trains_and_saves_the_head(tmp_path, attached):
    tiny.model(calibration={"temperatures": {"default": 2.0}}).save_pretrained(tmp_path / "base")
    model = OpenJevModel.from_pretrained(tmp_path / "base")
    config = LoraConfig(r=2, target_modules=["q_proj"] if attached else "all-linear")
    model, extra = (get_peft_model(model, config), {}) if attached else (model, {"peft_config": config})
    run = trainer(tmp_path / "run", model, mixed(), max_steps=2, learning_rate=0.01, extra=extra)
    run.train()
    run.save_model(tmp_path / "adapter")
    base = OpenJevModel.from_pretrained(tmp_path / "base")
    head = copy.deepcopy(base.decision_head.option_projection.weight)
    base.load_adapter(str(tmp_path / "adapter"))
    assert not base.decision_head.option_projection.weight.equal(head)
    assert answers(base) == pytest.approx(answers(run.model), abs=1e-6)


def test_an_adapter_over_an_unsaved_model_is_saved_with_it(tmp_path):
    run = trainer(tmp_path / "run", tiny.model(), mixed(), max_steps=2, learning_rate=0.01, lora_rank=2)
    run.train()
    run.save_model(tmp_path / "model")
    assert answers(OpenJevModel.from_pretrained(tmp_path / "model")) == pytest.approx(answers(run.model), abs=1e-5)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_training_drops_what_was_fitted_to_the_earlier_weights_and_keeps_the_costs(tmp_path, lora_rank):
    costs = {"costs": {"refund": {"pay": {"false": 1, "true": 0}}}}
    tiny.model(calibration={"temperatures": {"default": 2.0}} | costs).save_pretrained(tmp_path / "base")
    run = trainer(tmp_path / "run", load(tmp_path / "base"), mixed(1), max_steps=1, lora_rank=lora_rank)
    run.train()
    run.save_model(tmp_path / "saved")
    assert run.model.config.calibration == load(tmp_path / "saved").config.calibration == costs


def test_saving_an_adapter_after_calibrating_keeps_the_calibration(tmp_path):
    tiny.model().save_pretrained(tmp_path / "base")
    run = trainer(tmp_path / "run", load(tmp_path / "base"), mixed(1), max_steps=1, learning_rate=0.01, lora_rank=2)
    run.train()
    run.model.config.calibration = {"temperatures": {"default": 3.0}}
    run.save_model(tmp_path / "saved")
    assert answers(load(tmp_path / "saved")) == pytest.approx(answers(run.model), abs=1e-5)


def test_a_second_adapter_does_not_replace_the_first(tmp_path):
    trainer(tmp_path, model := tiny.model(), mixed(1), lora_rank=2)
    with pytest.raises(ValueError, match="holds an adapter already"):
        trainer(tmp_path, model, mixed(1), lora_rank=2)


def test_rows_to_evaluate_on_may_be_a_file(tmp_path):
    (path := tmp_path / "rows.csv").write_text("text,label\nmy card,billing\nmy order,shipping\n")
    run = trainer(tmp_path, tiny.model(), str(path), eval_dataset=str(path))
    assert run.evaluate()["eval_loss"] == pytest.approx(evaluate(run.model, path)["log_loss"], abs=1e-5)


def test_dropout_is_disabled_in_attention_too(tmp_path):
    model = tiny.model(tiny.backbone_config("modernbert", attention_dropout=0.5), "marker")
    run = trainer(tmp_path, model, mixed(2), disable_dropout=True)
    batch = run.collator(mixed(2))["batch"]
    assert_close(model.train()(batch).logits, model.eval()(batch).logits, **CLOSE)


def test_too_long_a_row_is_named(tmp_path):
    rows = [lessons.example("word " * 300, [lessons.WIDE], [[1] + [0] * 8], place="rows.csv line 7")]
    with pytest.raises(RequestError, match=r"rows\.csv line 7"):
        trained(tmp_path, tiny.model(max_branch_tokens=128), rows, max_steps=1)


@pytest.mark.parametrize(
    "settings", [{"max_options": 1}, {"none_of_the_above": 2}, {"max_minutes": 0}, {"head_only": True, "lora_rank": 2}]
)
def test_bad_settings_are_named(tmp_path, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        DecisionTrainingArguments(tmp_path, **settings)


COLOUR = [{"type": "choice", "options": ["one", "my", "card"]}]
TRUTH = {"Monday": [0.7, 0.2, 0.1], "order": [0.15, 0.3, 0.55]}


def distance_to_truth(model):
    found = [p for state in TRUTH for p in tiny.probabilities(model.decide(state, COLOUR))]
    return max(abs(p - q) for p, q in zip(found, itertools.chain(*TRUTH.values()), strict=True))


@pytest.mark.parametrize("objective", [None, "reinforce", "exact", "gaussian"])
def test_each_stage_recovers_a_distribution(tmp_path, objective):
    rows = [lessons.example(state, COLOUR * 4, [truth] * 4) for state, truth in TRUTH.items()]
    # A sum draws anew for each term, which is as good as a larger batch and much quicker.
    model, callbacks = tiny.model(), [ReinforceCallback("+".join([objective] * 12))] if objective else []
    assert distance_to_truth(model) > 0.3
    trained(tmp_path, model, rows, callbacks=callbacks, max_steps=50, learning_rate=3e-3, head_only=True)
    assert distance_to_truth(model) < 0.06


def test_feedback_on_the_chosen_actions_is_enough(tmp_path):
    def feedback(state, question, chosen):
        assert len(chosen) == 16
        return [TRUTH[state][question.keys.index(name)] for name in chosen]

    rows = [lessons.example(state, COLOUR * 4, [[1, 0, 0]] * 4) for state in TRUTH]  # The labels are wrong.
    model, callback = tiny.model(), ReinforceCallback(Reinforce(feedback=feedback))
    trained(tmp_path, model, rows, callbacks=[callback], max_steps=50, learning_rate=3e-3, head_only=True)
    assert distance_to_truth(model) < 0.05


def test_the_reference_is_the_model_at_the_switch_and_follows_a_shuffle(tmp_path):
    class Watch(Reinforce):
        def __call__(self, logits, decisions):
            seen.append((logits.detach(), decisions))
            return super().__call__(logits, decisions)

    seen, augmented = [], {"max_options": 3, "none_of_the_above": 1.0, "shuffle_options": True, "token_budget": 9999}
    callbacks = [ReinforceCallback(Watch(), start=0.5)]
    trained(tmp_path, tiny.model(), mixed(), callbacks=callbacks, max_steps=4, learning_rate=0.01, **augmented)
    (first, decisions), (second, later) = seen
    assert_close(decisions.reference, first, **CLOSE)
    assert not torch.allclose(later.reference, second, atol=1e-3)
    assert all(sorted(item.sources) == list(range(len(item.example.targets[item.number]))) for item in decisions.asked)
    assert any(list(item.sources) != sorted(item.sources) for item in decisions.asked)


def test_the_control_differs_in_nothing_but_its_objective(tmp_path):
    control = trained(tmp_path, tiny.model(), mixed(), callbacks=[ReinforceCallback("log")], **ONE_STEP)
    assert_close(control, stepped_by_hand(tiny.model(), mixed()), **CLOSE)


def test_the_callback_refuses_a_stock_trainer(tmp_path):
    model = tiny.model()
    stock = Trainer(model, TrainingArguments(tmp_path, **QUIET), DecisionCollator(model), mixed())
    stock.add_callback(ReinforceCallback())
    with pytest.raises(TypeError, match="DecisionTrainer"):
        stock.train()
