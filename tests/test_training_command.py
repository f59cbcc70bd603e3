import json
import shutil
from pathlib import Path

import lessons
import pytest
import tiny
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import openjev
from openjev import loading
from openjev.cli import main
from openjev.questions_openjev import parse_request
from openjev.training import Reinforce, run, stages
from openjev.training.recipe import Recipe, parse_yaml

RECIPE = Path(__file__).parents[1] / "recipes" / "openjev-4b.yaml"
TEAMS = {"card": "billing", "order": "shipping", "mail": "support"}


def write_tickets(folder):
    lines = [f"{word} {number},{team},{number % 5}" for number in range(20) for word, team in TEAMS.items()]
    (folder / "tickets.csv").write_text("\n".join(["text,label,region", *lines]))
    return folder / "tickets.csv"


@pytest.fixture
def train(tmp_path):
    tiny.model(calibration={"temperatures": {"noul": 9.0}}).save_pretrained(tmp_path / "start")

    def command(*flags, output="model", model="start", data=None):
        places = ["--model", tmp_path / model, "--output", tmp_path / output]
        return main(["train", *map(str, [data or write_tickets(tmp_path), *places, "--cpu", *flags])])

    return command


def results(folder):
    return json.loads((folder / "training.json").read_text())


def test_a_table_becomes_a_better_calibrated_model_with_a_card(train, tmp_path, capsys, monkeypatch):
    seen = {}

    def watch(module, name, position):
        original = getattr(module, name)

        def watched(*arguments, **keywords):
            seen[name] = {row.request.state for row in arguments[position]}
            return original(*arguments, **keywords)

        monkeypatch.setattr(module, name, watched)

    for call in ((stages, "DecisionTrainer", 2), (run, "calibrate", 1), (run, "evaluate", 1)):
        watch(*call)
    assert train("--epochs", "12", "--set", "training.head_learning_rate=5e-3", "--seed", "7") == 0
    assert [len(seen[name]) for name in ("DecisionTrainer", "calibrate", "evaluate")] == [48, 6, 6]
    assert len(set.union(*seen.values())) == 60

    record, printed = results(tmp_path / "model"), capsys.readouterr().out
    assert record["before"]["accuracy"] < record["after"]["accuracy"] == 1
    assert f"before training: {record['before']['accuracy']:.3f}" in printed and "after training: 1.000" in printed
    model = openjev.load(tmp_path / "model")
    scores = openjev.evaluate(model, tmp_path / "tickets.csv")
    assert scores["accuracy"] > 0.9 and scores["trained_rows"] == 48
    assert model.config.calibration["temperatures"].get("noul") != 9.0
    card = (tmp_path / "model" / "README.md").read_text()
    for fact in ("`start`", "rank-16 LoRA", "LogLoss()", "`tickets.csv`", "One label for each", "**Seed:** 7", "1.000"):
        assert fact in card
    assert str(tmp_path) not in card
    assert not (tmp_path / "model" / run.WORK_FOLDER).exists()
    assert openjev.calibrate(model, tmp_path / "tickets.csv")["calibration"]["fitted"]["questions"] == 12


def test_a_thin_calibrated_shipped_model_trains_and_calibrates_into_thin_ones(tmp_path, monkeypatch):
    base = tiny.model(tiny.publish(tmp_path / "backbone", nli=True))
    base.config.base_checkpoint["revision"] = "main"  # As if it came from the Hub.
    lessons.trained(tmp_path / "run", base, lessons.mixed(2), max_steps=1, learning_rate=0.01, lora_rank=2)
    costs = {"label": {"go": dict.fromkeys(TEAMS.values(), 1)}}
    base.config.calibration = {"temperatures": {"default": 3.0, "noul": 9.0}, "costs": costs}
    base.save_pretrained(tmp_path / "shipped", thin=True)
    monkeypatch.setattr(loading, "shipped_model", lambda: tmp_path / "shipped")
    tickets, saved = write_tickets(tmp_path), []
    save = run.save_standalone
    monkeypatch.setattr(run, "save_standalone", lambda model, *rest: saved.append(model) or save(model, *rest))

    assert main(["train", str(tickets), "--output", str(tmp_path / "trained"), "--cpu", "--steps", "2"]) == 0
    assert main(["calibrate", str(tickets), "--output", str(tmp_path / "calibrated")]) == 0
    trained, calibrated = (openjev.load(tmp_path / name) for name in ("trained", "calibrated"))
    for name, rank in (("trained", 2 + 16), ("calibrated", 2)):
        delta = load_file(tmp_path / name / "delta.safetensors")
        assert all(key.endswith((".up", ".down")) for key in delta if key.startswith("backbone."))
        assert max(len(delta[key]) for key in delta if key.endswith(".down")) == rank
    for found, expected in ((trained, saved[0]), (calibrated, base)):
        logits = [model.predict([model.encode(parse_request(tiny.REQUEST))]) for model in (found, expected)]
        assert_close(*logits, atol=1e-4, rtol=0)
        assert found.config.calibration["costs"] == costs
    assert "noul" not in trained.config.calibration["temperatures"]
    assert calibrated.config.calibration["temperatures"]["noul"] == 9.0


def test_nothing_is_overwritten_unasked(train, tmp_path, capsys):
    before = (tmp_path / "start" / "model.safetensors").read_bytes()
    assert train("--steps", "1", output="start") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "start" / "model.safetensors").read_bytes() == before
    assert train("--steps", "1", "--overwrite", output="start") == 0
    assert (tmp_path / "start" / "model.safetensors").read_bytes() != before


def test_a_stopped_run_resumes_to_the_same_model(train, tmp_path, monkeypatch, capsys):
    flags = ["--steps", "3", "--rl", "--set", "training.save_steps=1"]
    assert train(*flags, output="whole") == 0
    observe, calls = Reinforce.observe, []

    def interrupted(self, decisions, actions):
        if decisions.progress > 0.5:
            raise KeyboardInterrupt
        return observe(self, decisions, actions)

    monkeypatch.setattr(Reinforce, "observe", interrupted)
    assert train(*flags) == 130
    assert train(*flags, "--seed", "1") == 1
    assert "unfinished run with other data or settings" in capsys.readouterr().err
    with monkeypatch.context() as patch:  # As on a device that holds out another number of rows.
        patch.setattr(run, "HELD_OUT_ROWS", 3)
        assert train(*flags) == 1
    assert "same kind of device" in capsys.readouterr().err
    (tmp_path / "start").rename(tmp_path / "kept")
    tiny.model(seed=1).save_pretrained(tmp_path / "start")
    assert train(*flags) == 1
    assert "started from other weights" in capsys.readouterr().err
    shutil.copytree(tmp_path / "kept", tmp_path / "start", dirs_exist_ok=True)
    monkeypatch.setattr(Reinforce, "observe", lambda *given: calls.append(given[1].progress) or observe(*given))
    assert train(*flags) == 0
    assert set(calls) == {2 / 3}
    assert_close(*(lessons.weights(openjev.load(tmp_path / name)) for name in ("model", "whole")), atol=0, rtol=0)
    assert [stage["rows"] for stage in results(tmp_path / "model")["stages"]] == [33, 15 + 33 // 4]


@pytest.mark.parametrize("nli", [False, True])
def test_a_backbone_starts_a_branch_model(train, tmp_path, nli, capsys):
    tiny.publish(tmp_path / "backbone", nli=nli)
    flags = ["--split-by", "region", "--teacher", tmp_path / "start", "--set", "selection_share=0.1", "--json"]
    capsys.readouterr()
    assert train("--epochs", "2", *flags, model="backbone") == 0
    record = json.loads(capsys.readouterr().out)
    assert record["rows"] == {"train": 24, "selection": 12, "calibration": 12, "test": 12}
    assert "the model `start`" in record["targets"]
    model = openjev.load(tmp_path / "model")
    assert model.config.family == "branch" and (model.decision_head.prior is not None) == nli


def test_a_chat_model_starts_a_readout_model(train, tmp_path):
    AutoModelForCausalLM.from_config(tiny.backbone_config("llama")).save_pretrained(tmp_path / "chat")
    tiny.tokenizer().save_pretrained(tmp_path / "chat")
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
    (tmp_path / "chat" / "chat_template.jinja").write_text(template)
    assert train("--steps", "1", model="chat") == 0
    start, model = openjev.load(tmp_path / "chat"), openjev.load(tmp_path / "model")
    assert model.config.family == "readout"
    assert not model.backbone.model.layers[1].mlp.up_proj.weight.equal(
        start.backbone.model.layers[1].mlp.up_proj.weight
    )


def test_a_teacher_labels_unlabelled_rows(train, tmp_path):
    (tmp_path / "texts.csv").write_text("\n".join(["text", *lessons.WORDS]))
    (tmp_path / "questions.json").write_text(json.dumps({"team": tiny.QUESTIONS["team"]}))
    flags = ["--teacher", tmp_path / "start", "--unlabelled", "--questions", tmp_path / "questions.json"]
    assert train("--steps", "1", *flags, data=tmp_path / "texts.csv") == 0
    assert results(tmp_path / "model")["before"]["brier"] == pytest.approx(0, abs=1e-8)  # It is its own teacher.


def test_the_published_recipe_runs_both_stages(train, tmp_path):
    (tmp_path / "data").mkdir()
    options = [{"id": name, "name": name, "criteria": None} for name in ("a", "b")]
    row = {"question": "Which?", "task": "choice", "category": "c", "options": options, "score_values": None}
    row["answer"] = {"kind": "soft", "probabilities": [0.3, 0.7]}
    for split, count in (("SFT", 16), ("RL", 8)):
        lines = [json.dumps(row | {"state": f"{split} {number}"}) for number in range(count)]
        (tmp_path / "data" / f"{split}.jsonl").write_text("\n".join(lines))
    tiny.publish(tmp_path / "qwen", "qwen3_5_text")
    flags = ["--config", RECIPE, "--set", "head.ffn_dim=8", "--set", "head.set_dim=8"]
    assert train(*flags, model="qwen", data=tmp_path / "data") == 0
    record = results(tmp_path / "model")
    first, second = record["stages"]
    assert (first["learning_rate"], second["learning_rate"]) == (4e-6, 7.5e-7)
    assert second["loss"].startswith("Reinforce(") and "whole backbone" in record["updated"]
    assert second["rows"] == record["rows"]["train"] - first["rows"] + first["rows"] // 4
    assert 6 <= record["rows"]["train"] - first["rows"] <= 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "training.lora_rnk=4"], "did you mean training.lora_rank?"),
        (["--set", "training.learning_rate=fast"], "training.learning_rate must be"),
        (["--set", "test_share=lots"], "test_share must be"),
        (["--set", "training=3", "--seed", "1"], "training must be"),
        (["--set", "test_share"], "KEY=VALUE"),
        (["--rl", "ppo"], "cannot read the loss"),
        (["--split-by", "city"], "no column 'city'"),
        (["--epochs", "0"], "num_train_epochs"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(train, tmp_path, capsys, flags, message):
    assert train(*flags) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "model").exists()


def test_too_long_a_row_is_refused_at_the_start(train, tmp_path, capsys):
    data = tmp_path / "long.csv"
    data.write_text(write_tickets(tmp_path).read_text() + "\n" + "word " * 2000 + ",billing,1")
    assert train("--steps", "1", data=data) == 1
    assert "line 62" in capsys.readouterr().err
    assert train("--steps", "1", "--truncate", data=data) == 0


def test_small_tables_get_more_epochs(tmp_path):
    recipe = Recipe.of(parse_yaml("training: {use_cpu: true}", "the test"))
    assert [recipe.arguments(tmp_path, rows, "float16").num_train_epochs for rows in (50, 400, 9000)] == [8, 4, 2]


@pytest.mark.parametrize(
    ("has_bfloat16", "gpu_dtype", "expected"),
    [(True, "float16", ["bf16"]), (False, "float16", ["fp16"]), (False, "bfloat16", [])],
)
def test_a_gpu_gets_a_precision_that_it_has_and_the_model_bears(monkeypatch, has_bfloat16, gpu_dtype, expected):
    recipe = Recipe()
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda including_emulation: has_bfloat16)
    monkeypatch.setattr("openjev.training.recipe.DecisionTrainingArguments", lambda folder, **settings: settings)
    settings = recipe.arguments("run", 100, gpu_dtype)
    assert [name for name in ("bf16", "fp16") if settings.get(name)] == expected
