"""Loading is strict and says what is wrong; converting loses nothing; Laya's package reads our export."""

import hashlib
import json
import random
import re
import runpy
import shutil
from contextlib import nullcontext

import pytest
import released
import tiny
import torch
from peft import LoraConfig, get_peft_model
from released import GOLDENS, change, distance, distributions
from safetensors.torch import load_file, save_file

import openjev
from openjev import OpenJevModel, RequestError
from openjev.cli import main
from openjev.converters import export_laya

# (format, file, one of its tensors)
TENSORS = [
    ("bert4jev", "model.safetensors", "encoder.layer.1.output.dense.weight"),
    ("bert4jev", "head.safetensors", "2.weight"),
    ("laya", "model.safetensors", "encoder.layers.1.attn.Wo.weight"),
    ("laya", "model.safetensors", "head.layers.1.linear1.weight"),
    ("laya", "model.safetensors", "act_head.0.weight"),
    ("clef", "joint_head.safetensors", "type_embedding.weight"),
    ("clef", "model-*", "lm_head.weight"),
    ("clef", "model-*", "model.visual.merger.linear_fc1.weight"),
    ("openjev-4b", "decision_head.safetensors", "option_compatibility.weight"),
    ("openjev-4b", "backbone/*.safetensors", "layers.0.linear_attn.out_proj.weight"),
]


def reseal(folder):
    """Make an OpenJev-4B manifest agree with its files again."""
    if (folder / "manifest.json").exists():
        contents = {
            name: (folder / name).read_bytes() for name in json.loads((folder / "manifest.json").read_text())["files"]
        }
        files = {
            name: {"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)} for name, data in contents.items()
        }
        change(folder / "manifest.json", files=files)
        (folder / "COMPLETE").write_text(hashlib.sha256((folder / "manifest.json").read_bytes()).hexdigest() + "\n")


@pytest.mark.parametrize(("name", "files", "tensor"), TENSORS)
def test_a_missing_extra_or_mis_shaped_tensor_or_a_cut_file_is_named(name, files, tensor, tmp_path):
    folder = released.copy(name, tmp_path)
    (file,) = (path for path in folder.glob(files) if tensor in load_file(path))
    rest = {key: value.clone() for key, value in load_file(file).items()}
    value = rest.pop(tensor)
    faults = {
        "lacks": {},
        "unexpected": {tensor: value, f"{tensor}2": value.clone()},
        "mis-shaped": {tensor: value[:, 1:].contiguous()},
    }
    for fault, tensors in faults.items():
        save_file(rest | tensors, file)
        reseal(folder)
        with pytest.raises(ValueError, match=f"{fault} tensors: {re.escape(tensor)}"):
            released.load(folder)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{file.name} is damaged"):
        released.load(folder)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=file.name):
        released.load(folder)


@pytest.mark.parametrize(
    "file", ["backbone/model-00002-of-00003.safetensors", "calibration.json", "manifest.json", "COMPLETE"]
)
def test_the_manifest_catches_one_changed_bit(file, tmp_path):
    folder = released.copy("openjev-4b", tmp_path)
    data = bytearray((folder / file).read_bytes())
    data[-3] ^= 1
    (folder / file).write_bytes(data)
    with pytest.raises(ValueError, match=file):
        released.load(folder)


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("laya", "rl_agent_config.json", {"option_layout": "diagonal"}, "option_layout 'diagonal'"),
        ("laya", "rl_agent_config.json", "{}", "rl_agent_config.json lacks the key 'head_layers'"),
        ("laya", "encoder/config.json", "{", "config.json is damaged"),
        ("laya", "tokenizer/tokenizer.json", "{", "tokenizer.json is damaged"),
        ("bert4jev", "open_jev_config.json", {"temperature": 0}, "temperature 0"),
        ("bert4jev", "config.json", {"model_type": "homemade"}, "own code is never run"),
        ("clef", "joint_head_config.json", {"experts": 2}, "'experts'"),
        ("clef", "joint_head_config.json", {"hidden_size": 64}, "hidden_size 64"),
        ("clef", "model.safetensors.index.json", {"weight_map": {"a": "../b"}}, "outside"),
        ("openjev-4b", "openjev_config.json", {"serializer": {"version": 2}}, "version 2"),
    ],
)
def test_settings_that_cannot_be_honoured_are_named(name, file, content, message, tmp_path):
    folder = released.copy(name, tmp_path)
    if isinstance(content, str):
        (folder / file).write_text(content)
    else:
        change(folder / file, **content)
    reseal(folder)
    with pytest.raises(ValueError, match=message):
        released.load(folder)


def test_openjev_4b_takes_its_temperature_and_limits_from_its_files(tmp_path):
    folder, case = released.copy("openjev-4b", tmp_path), released.cases("openjev-4b")[0]
    change(folder / "calibration.json", temperature=2.5)
    change(folder / "openjev_config.json", serializer={"max_branch_length": 300, "max_decision_tokens": 400})
    reseal(folder)
    model = released.load(folder)
    expected = {key: (torch.tensor(p).log() / 2.5).softmax(0).tolist() for key, p in case["probabilities"].items()}
    assert distance(model.decide(**case["request"]), expected) < 1e-5
    for state, count, limit in (("a " * 400, 2, 300), ("a", 100, 400)):
        with pytest.raises(RequestError, match=f"the limit is {limit} "):
            model.decide(state, [openjev.Choice("?", [str(n) for n in range(count)])])


def test_laya_falls_back_on_its_base_for_the_encoder_config_and_the_tokenizer(tmp_path):
    folder, case = released.copy("laya", tmp_path), released.cases("laya")[0]
    base = shutil.move(folder / "tokenizer", tmp_path / "base")
    shutil.move(folder / "encoder/config.json", base)
    change(folder / "rl_agent_config.json", encoder=str(base))
    assert distance(released.load(folder).decide(**case["request"]), case["probabilities"]) < 1e-5


def test_what_is_no_model_gets_a_remedy(tmp_path):
    tiny.publish(tmp_path / "bare")
    (tmp_path / "file").touch()
    for source, settings, message in [
        (tmp_path / "absent", {}, "there is no folder"),
        (tmp_path, {"subfolder": "absent"}, "check the subfolder"),
        (tmp_path / "file", {}, "is a file"),
        (tmp_path, {}, "found no model"),
        (tmp_path / "bare", {}, "from_backbone"),
        ("nobody/nothing", {"local_files_only": True}, "not in the cache"),
        (tmp_path, {"device": "abacus"}, "cannot use the device"),
    ]:
        with pytest.raises((OSError, ValueError), match=message):
            openjev.load(source, **settings)


def test_the_hub_gives_only_the_wanted_files_and_a_conversion_needs_no_openjev(hub, tmp_path):
    hub.add("makers/laya", GOLDENS / "laya/checkpoint")
    hub.add("makers/clef", GOLDENS / "joint-head/checkpoint")
    hub.add("makers/4b", GOLDENS / "openjev-4b/checkpoint")
    hub.add("makers/bert4jev", GOLDENS / "bert4jev/checkpoint")
    hub.repos["makers/bert4jev"]["configuration_bert4jev.py"] = b"raise SystemExit('its code was run')"
    errors = hub.run(
        """
        import openjev
        for name in ("laya", "clef", "4b", "bert4jev"):
            subfolder = "multilingual" if name == "laya" else None
            openjev.load(f"makers/{name}", subfolder=subfolder, dtype="stored").push_to_hub(f"user/{name}")
        openjev.load("makers/laya", subfolder="multilingual", local_files_only=True)
        try:
            openjev.load("makers/absent")
        except OSError as error:
            print(json.dumps(str(error)))
        """
    )
    assert "hf auth login" in errors
    assert all(path.startswith("multilingual/") for repo, path in hub.downloads if repo == "makers/laya")
    assert not any(path.endswith((".py", ".model")) for _, path in hub.downloads)

    names = {
        "laya": ("laya-multilingual", 2),
        "clef": ("clef", 11),
        "4b": ("openjev-4b", 7),
        "bert4jev": ("bert4jev", 7),
    }
    cases = {repo: released.cases(name)[index] for repo, (name, index) in names.items()}
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    answers = hub.run(
        """
        from transformers import AutoModel
        answers = {}
        for name, case in json.load(open(sys.argv[1])).items():
            model = AutoModel.from_pretrained(f"user/{name}", trust_remote_code=True, dtype="float32")
            answers[name] = model.systemone(case["request"])["answers"]
        print(json.dumps(answers))
        """,
        tmp_path / "cases.json",
        without=["openjev"],
    )
    assert max(distance(answers[repo], case["probabilities"]) for repo, case in cases.items()) < 1e-5


@pytest.mark.parametrize("base", ["openjev", "laya-multilingual"])
def test_an_adapter_folder_loads_on_its_base(base, tmp_path):
    if base == "openjev":
        tiny.model("modernbert").save_pretrained(tmp_path / "base")
    model = released.load(tmp_path / "base") if base == "openjev" else released.golden(base)
    before = distributions(model.decide(**tiny.REQUEST))
    lora = LoraConfig(target_modules=["Wqkv"], modules_to_save=["decision_head"], init_lora_weights=False)
    adapted = get_peft_model(model, lora).eval()
    for name, parameter in adapted.named_parameters():
        if "modules_to_save" in name:
            parameter.data += 0.02 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "adapter")
    assert main(["convert", str(tmp_path / "adapter"), "--output", str(tmp_path / "out"), "--dtype", "float32"]) == 0
    for folder in ("adapter", "out"):
        answers = released.load(tmp_path / folder).decide(**tiny.REQUEST)
        assert distance(answers, distributions(adapted.decide(**tiny.REQUEST))) < 1e-5
        assert distance(answers, before) > 1e-3


def test_convert_replaces_only_an_earlier_conversion(tmp_path, capsys):
    source, other, out = released.copy("bert4jev", tmp_path), released.copy("laya", tmp_path), tmp_path / "out"
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for output, message in ((source, "is the model to convert"), (other, "another format")):
        assert main(["convert", str(source), "--output", str(output)]) == 1
        assert message in capsys.readouterr().err
    assert main(["convert", str(source), "--output", str(out), "--to", "laya"]) == 1
    assert "only the marker family" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for folder, family in ((source, "span"), (other, "marker")):
        assert main(["convert", str(folder), "--output", str(out), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["family"] == released.load(out).config.family == family
    tiny.model().save_pretrained(out)  # As training into that folder does.
    assert main(["convert", str(source), "--output", str(out)]) == 1
    assert "a model of its own" in capsys.readouterr().err
    assert released.load(out).config.family == "branch"


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ({"temperatures": {"default": 0.3}}, "from 0.5 to 5"),
        ({"temperatures": {"choice:11+": 6.0}}, "choice:11"),
        ({"binning": {"default": {"edges": [0.5], "values": [0.4, 0.9]}}}, "binning"),
        ({"thresholds": {"default": 0.5}}, "thresholds"),
    ],
)
def test_a_calibration_that_laya_cannot_hold_is_refused(calibration, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export_laya(tiny.model("modernbert", "marker", calibration=calibration), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def assert_laya_agrees(model, folder):
    laya = pytest.importorskip("laya")
    model.config.calibration = {"temperatures": {"default": 0.6, "noul": 2.0, "choice:3-5": 0.5}}
    with torch.no_grad():  # A fresh head scores all options about alike.
        model.decision_head.scorer[3].weight.mul_(10)
    export_laya(model, folder)
    agent = laya.load(str(folder), device="cpu")
    for state in (tiny.STATE, [{"note": "café"}, tiny.STATE * 8]):
        ours = model.decide(state, tiny.QUESTIONS)
        assert distance(ours, distributions(agent.system_one(state, tiny.QUESTIONS)["answers"])) < 1e-4  # It rounds.
        assert max(abs(p[0] - 1 / len(p)) for p in distributions(ours).values()) > 0.02


@pytest.mark.parametrize("parallel", [False, True])
def test_the_laya_package_gives_our_probabilities(parallel, tmp_path):
    backbone = tiny.backbone_config("modernbert", hidden_size=128)
    assert_laya_agrees(tiny.model(backbone, "marker", layout={"parallel": parallel}), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_len": 96, "head_max_len": 64, "temperature": [9, "hot", True], "temperature_by_options": {}},
        {"max_len": 60, "head_max_len": 80, "option_layout": "parallel"},
    ],
)
def test_cuts_equal_those_of_the_laya_package_under_tight_budgets(settings, tmp_path):
    laya, rng = pytest.importorskip("laya"), random.Random(0)
    folder = released.copy("laya", tmp_path)
    change(folder / "rl_agent_config.json", **settings)
    model, agent = released.load(folder), laya.load(str(folder), device="cpu")

    def text(most):
        return " ".join(rng.choices(tiny.STATE.split(), k=rng.randint(1, most)))

    outcomes = set()
    for _ in range(40):
        criteria = {str(n): text(rng.choice([1, 3, 30])) for n in range(rng.choice([1, 2, 5, 14, 30]))}
        state = rng.choice([text(3), text(60), [text(40), text(40)]])
        questions = {"q": {"type": "choice", "instructions": text(rng.choice([2, 40])), "criteria": criteria}}
        try:
            expected = agent.system_one(state, questions)["answers"]
        except ValueError:
            outcomes.add("refused")
            with pytest.raises(RequestError):
                model.decide(state, questions, truncate=True)
            continue
        answers = model.decide(state, questions, truncate=True)
        assert distance(answers, distributions(expected)) < 1e-4
        outcomes.add("cut" if "truncated" in answers["q"] else "whole")
        with pytest.raises(RequestError) if "truncated" in answers["q"] else nullcontext():
            assert model.decide(state, questions) == answers
    assert outcomes == {"refused", "cut", "whole"}


@pytest.mark.hub
def test_the_laya_package_gives_our_probabilities_on_modernbert_base(tmp_path):
    torch.manual_seed(0)
    assert_laya_agrees(OpenJevModel.from_backbone("answerdotai/ModernBERT-base", "marker"), tmp_path)


def test_the_routing_example_uses_both_of_layas_checkpoints(capsys):
    runpy.run_path(str(GOLDENS.parents[1] / "examples/route_languages.py"))["main"](str(GOLDENS / "laya/checkpoint"))
    routes = {line[32:35]: line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert routes == {"I w": "english", "The": "english", "Mei": "multilingual", "アプリ": "multilingual"}
