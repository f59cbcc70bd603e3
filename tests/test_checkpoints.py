"""Saved equals loaded: whole, thin and half precision, from a folder and from the Hub."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

import openjev
from openjev import OpenJevModel, jev_infer, precision_openjev

ROOT = Path(__file__).parent.parent
RELEASED = ROOT / "tests/goldens/format-1"  # Never regenerate these: every release must open them as they are.
# Remote code may count on none of these.
OPTIONAL = ("openjev", "peft", "accelerate", "datasets", "evaluate", "scipy", "sklearn", "PIL")


def numbers(model):
    return tiny.probabilities(model.decide(**tiny.REQUEST))


def close(model, tolerance=1e-5):
    return pytest.approx(numbers(model), abs=tolerance)


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["value_proj", "key_proj"], modules_to_save=["decision_head"])
    tuned = peft.get_peft_model(model, config)
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return tuned.eval()


@pytest.fixture
def published(tmp_path):
    """A branch model on a backbone that lies in a folder."""
    return tiny.model(tiny.publish(tmp_path / "backbone", nli=True))


def test_a_process_without_openjev_gets_the_same_numbers_from_folders_and_the_hub(hub, tmp_path):
    names = ("llama", "qwen3_5_text", "bert", "modernbert", "deberta-v2", "gpt2")
    models = {name: tiny.model(name) for name in names} | {"nli": tiny.model("roberta", "entailment")}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    hub.add("maker/nli", tiny.publish(tmp_path / "published", nli=True))
    thin = hub.run(
        """
        import openjev
        model = openjev.load("maker/nli", dtype="float32")
        model.save_pretrained("thin", thin=True, push_to_hub=True, repo_id="user/thin")
        print(json.dumps(model.decide(**json.loads(sys.argv[1]))))
        """,
        json.dumps(tiny.REQUEST),
    )
    assert "model.safetensors" not in hub.repos["user/thin"]
    pinned = json.loads(hub.repos["user/thin"]["config.json"])["base_checkpoint"]
    assert pinned == {"name": "maker/nli", "revision": hub.commit("maker/nli")}

    found = hub.run(
        """
        from transformers import AutoModel, AutoTokenizer, pipeline
        request, root, *names = json.loads(sys.argv[1]), *sys.argv[2:]
        load = lambda name: AutoModel.from_pretrained(name, trust_remote_code=True)
        found = {name: load(f"{root}/{name}").decide(**request) for name in names}
        load(f"{root}/llama").push_to_hub("user/whole")
        found["hub"], found["thin"] = (load(name).decide(**request) for name in ("user/whole", "user/thin"))
        decide = pipeline("decision", model="user/whole", trust_remote_code=True)
        found["pipeline"] = [
            decide(request),
            decide(json.dumps(request)),
            decide(request["state"], questions=request["questions"]),
            *decide([request]),
            *decide(iter([request])),
        ]
        sys.path.insert(0, f"{root}/llama")
        from jev_infer import OpenJev
        found["jev_infer"] = OpenJev.from_pretrained(f"{root}/llama").decide(**request)
        found["ids"] = AutoTokenizer.from_pretrained("user/whole", trust_remote_code=True).encode_text("a [SEP]")
        print(json.dumps(found))
        """,
        json.dumps(tiny.REQUEST),
        tmp_path,
        *models,
        without=OPTIONAL,
    )
    for name, model in models.items():
        assert tiny.probabilities(found[name]) == close(model), name
    for answers in (found["hub"], found["jev_infer"], *found["pipeline"]):
        assert tiny.probabilities(answers) == close(models["llama"])
    assert len(found["pipeline"]) == 5
    assert tiny.probabilities(found["thin"]) == pytest.approx(tiny.probabilities(thin), abs=1e-5)
    assert found["ids"] == models["llama"].tokenizer.encode_text("a [SEP]")
    assert {path.name for path in ROOT.glob("*_openjev.py")} <= set(hub.repos["user/whole"])


def test_a_thin_checkpoint_holds_lora_factors_and_changed_tensors_and_can_be_tuned_again(published, tmp_path):
    published.backbone.classifier.bias.data += 1
    for generation in (1, 2):
        tuned = with_lora(published)
        tuned.get_base_model().save_pretrained(tmp_path / "thin", thin=True)
        published = OpenJevModel.from_pretrained(tmp_path / "thin")
        assert numbers(published) == close(tuned)
        delta = load_file(tmp_path / "thin/delta.safetensors")
        whole = [name for name in delta if name.startswith("backbone") and not name.endswith((".up", ".down"))]
        assert whole == ["backbone.classifier.bias"]
        assert delta["backbone.deberta.encoder.layer.0.attention.self.key_proj.weight.up"].shape == (32, 2 * generation)


@pytest.mark.parametrize("thin", [False, True])
def test_a_peft_adapter_loads_through_auto_model_with_its_head(published, tmp_path, thin):
    published.save_pretrained(tmp_path / "base", thin=thin)
    tuned = with_lora(openjev.load(tmp_path / "base", dtype="float32"))
    tuned.save_pretrained(tmp_path / "adapter")
    loaded = AutoModel.from_pretrained(tmp_path / "adapter")
    assert numbers(loaded) == close(tuned) != numbers(published)
    loaded.save_pretrained(tmp_path / "again")
    assert numbers(AutoModel.from_pretrained(tmp_path / "again")) == close(tuned)


def test_half_precision_does_not_replace_its_own_full_weights_unasked(published, tmp_path):
    published.save_pretrained(tmp_path / "full")
    half = openjev.load(tmp_path / "full", dtype="bfloat16")
    with pytest.raises(ValueError, match="would round"):
        half.save_pretrained(tmp_path / "full")
    assert numbers(openjev.load(tmp_path / "full", dtype="stored")) == close(published)
    half.save_pretrained(tmp_path / "full", dtype="bfloat16")
    assert openjev.load(tmp_path / "full", dtype="stored").backbone.dtype == torch.bfloat16


def test_jev_infer_as_a_script_refuses_a_repeated_question(published, tmp_path, monkeypatch, capsys):
    published.save_pretrained(tmp_path / "model")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.argv", ["jev_infer", str(tmp_path / "request.json"), "--model", str(tmp_path / "model")])
    (tmp_path / "request.json").write_text(json.dumps(tiny.REQUEST))
    jev_infer.main()
    assert tiny.probabilities(json.loads(capsys.readouterr().out)["answers"]) == close(published)
    (tmp_path / "request.json").write_text('{"state": "a", "questions": {"q": {}, "q": {}}}')
    with pytest.raises(ValueError, match="'q'"):
        jev_infer.main()


def test_adapters_keep_their_answers_over_every_edition_of_the_shipped_model(published, tmp_path):
    shipped, adapters = tmp_path / "hub_repo", {}
    for number in range(4):
        if number:
            (earlier := shipped / f"earlier/edition-{number - 1}").mkdir(parents=True)
            for name in ("config.json", "delta.safetensors"):
                (shipped / name).rename(earlier / name)
            with_lora(tiny.model(tmp_path / "backbone")).get_base_model().save_pretrained(shipped, thin=True)
        else:
            tiny.model(tmp_path / "backbone", "entailment").save_pretrained(shipped, thin=True)
        adapters[number] = with_lora(openjev.load(shipped))
        if number < 2:  # as those releases saved them
            adapters[number].active_peft_config.revision = None
        adapters[number].save_pretrained(tmp_path / str(number))

    for number, adapter in adapters.items():
        folder = tmp_path / str(number)
        attached = peft.PeftModel.from_pretrained(openjev.load(shipped, revision=f"edition-{number}"), folder)
        for loaded in (AutoModel.from_pretrained(folder), openjev.load(folder), attached):
            assert numbers(loaded) == close(adapter)
    for number in (1, 2):
        with pytest.raises(ValueError, match=f"trained on edition-{number}"):
            peft.PeftModel.from_pretrained(openjev.load(shipped), tmp_path / str(number))
        with pytest.raises(ValueError, match=f"trained on edition-{number}"):
            openjev.load(shipped).load_adapter(str(tmp_path / str(number)))
    with pytest.raises(ValueError, match="no revision 'edition-4'"):
        openjev.load(shipped, revision="edition-4")


@pytest.mark.parametrize("thin", [False, True])
def test_weights_are_as_readable_as_the_other_files(published, tmp_path, thin):
    published.save_pretrained(tmp_path / "model", thin=thin)
    [weights] = (tmp_path / "model").glob("*.safetensors")
    assert weights.stat().st_mode == (tmp_path / "model/config.json").stat().st_mode


def test_a_thin_model_asks_the_hub_for_its_backbone_only_once(published, hub, tmp_path):
    hub.add("user/backbone", tmp_path / "backbone")
    published.save_pretrained(tmp_path / "thin", thin=True)
    config = json.loads((tmp_path / "thin/config.json").read_text())
    config["base_checkpoint"] = {"name": "user/backbone", "revision": hub.commit("user/backbone")}
    (tmp_path / "thin/config.json").write_text(json.dumps(config))
    with pytest.raises(ConnectionError, match="user/backbone, is not in the cache"):
        openjev.load(tmp_path / "thin", local_files_only=True)
    code = """
        import huggingface_hub, openjev
        openjev.load(sys.argv[1])
        huggingface_hub.get_session().send = lambda *arguments, **settings: sys.exit("the Hub was asked")
        print(json.dumps(openjev.load(sys.argv[1]).decide(**json.loads(sys.argv[2]))))
    """
    assert tiny.probabilities(hub.run(code, tmp_path / "thin", json.dumps(tiny.REQUEST))) == close(published)


def test_an_adapter_does_not_inherit_the_calibration_of_its_base(published):
    published.config.calibration = {"temperatures": {"default": 2.0}, "thresholds": {"default": 0.9}}
    assert with_lora(published).config.calibration == {}


def test_merging_an_adapter_after_deciding_is_seen(published):
    before = numbers(published)
    tuned = with_lora(published)
    assert close(tuned) == numbers(tuned.merge_and_unload()) != before


@pytest.mark.parametrize("thin", [False, True])
def test_saved_in_float16_and_widened_again_on_a_cpu(published, tmp_path, thin):
    published.save_pretrained(tmp_path / "half", thin=thin, dtype=torch.float16)
    (weights,) = (tmp_path / "half").glob("*.safetensors")
    assert {tensor.dtype for tensor in load_file(weights).values()} == {torch.float16}
    loaded = OpenJevModel.from_pretrained(tmp_path / "half")
    assert loaded.dtype == published.dtype == torch.float32
    assert numbers(loaded) == close(published, 0.01)
    half = OpenJevModel.from_pretrained(tmp_path / "half", dtype=torch.float16)
    assert (half.backbone.dtype, half.decision_head.option_projection.weight.dtype) == (torch.float16, torch.float32)


def test_weights_too_large_for_float16_are_refused_and_the_earlier_model_stays_whole(tmp_path):
    model = tiny.model()
    model.save_pretrained(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    model.backbone.norm.weight.data[0] = 1e6
    with pytest.raises(ValueError, match=r"norm\.weight is not finite"):
        model.save_pretrained(tmp_path, dtype="float16")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_saving_thin_over_whole_leaves_no_stale_weights(published, tmp_path):
    published.save_pretrained(tmp_path / "model", max_shard_size="50KB")
    published.save_pretrained(tmp_path / "model", thin=True)
    assert [path.name for path in (tmp_path / "model").glob("*safetensors*")] == ["delta.safetensors"]


def test_a_whole_save_folds_in_an_attached_lora(published, tmp_path):
    tuned = with_lora(published)
    tuned.get_base_model().save_pretrained(tmp_path / "whole")
    assert numbers(OpenJevModel.from_pretrained(tmp_path / "whole")) == close(tuned)


def test_a_model_is_never_saved_over_its_backbone_or_mixed_with_an_adapter(published, tmp_path):
    with pytest.raises(ValueError, match="own backbone"):
        published.save_pretrained(tmp_path / "backbone", thin=True)
    published.save_pretrained(tmp_path / "model")
    tuned = with_lora(published)
    tuned.save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="holds a model and an adapter"):
        openjev.load(tmp_path / "model")
    with pytest.raises(ValueError, match="holds a PEFT adapter"):
        tuned.merge_and_unload().save_pretrained(tmp_path / "model")


@pytest.mark.parametrize(
    "kind",
    [("deberta-v2", "branch"), ("qwen3_5_text", "branch"), ("modernbert", "marker"), ("llama", "joint")],
    ids=str,
)
def test_a_model_offloaded_to_disk_gives_the_same_numbers(kind, tmp_path):
    model = tiny.model(*kind)
    model.save_pretrained(tmp_path / "model")
    places = {"backbone": "disk", "decision_head": "disk"}
    offloaded = OpenJevModel.from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path / "off")
    assert numbers(offloaded) == close(model)


def test_added_tokens_are_used_at_once_and_after_loading(tmp_path):
    model = tiny.model()
    before = numbers(model)
    model.tokenizer.add_tokens(["should handle"])
    model.resize_token_embeddings(600, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert close(OpenJevModel.from_pretrained(tmp_path)) == numbers(model) != before


def test_a_misspelt_setting_and_a_bare_backbone_are_refused(published, tmp_path):
    with pytest.raises(TypeError, match="max_branch_token"):
        tiny.model(max_branch_token=5)
    with pytest.raises(ValueError, match="from_backbone"):
        OpenJevModel.from_pretrained(tmp_path / "backbone")


def test_saving_never_writes_through_a_link(tmp_path):
    (tmp_path / "source.py").write_text("mine")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/modeling_openjev.py").symlink_to(tmp_path / "source.py")
    tiny.model().save_pretrained(tmp_path / "model")
    assert (tmp_path / "source.py").read_text() == "mine"


@pytest.mark.parametrize("name", sorted(json.loads((RELEASED / "answers.json").read_text())))
def test_checkpoints_of_format_1_give_the_answers_that_they_gave_when_saved(name, monkeypatch):
    monkeypatch.chdir(RELEASED)  # The thin one names its backbone by a relative path.
    saved = json.loads(Path("answers.json").read_text())[name]
    answers = openjev.load(name).decide(**saved["request"])
    assert tiny.probabilities(answers) == pytest.approx(tiny.probabilities(saved["answers"]), abs=1e-5)
    assert [set(answer) for answer in answers.values()] == [set(answer) for answer in saved["answers"].values()]


def test_a_vision_language_checkpoint_gives_only_its_text_tower_to_a_family_that_reads_no_images():
    folder = ROOT / "tests/goldens/joint-head/checkpoint"
    ours = OpenJevModel.from_backbone(folder).backbone.state_dict()
    torch.testing.assert_close(ours, AutoModel.from_pretrained(folder, dtype="float32").language_model.state_dict())


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_gets_bfloat16_only_if_it_has_it(native, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(precision_openjev, "cpu_has_bfloat16", lambda: native)
    tiny.model().half().save_pretrained(tmp_path)
    assert openjev.load(tmp_path, device="cpu").backbone.dtype == expected
    assert AutoModel.from_pretrained(tmp_path).backbone.dtype == torch.float32


def test_a_newer_format_is_refused(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": config["format_version"] + 1}))
    with pytest.raises(ValueError, match=r"format version 2, newer .* upgrade"):
        openjev.load(tmp_path)


@pytest.mark.parametrize("thin", [False, True])
@pytest.mark.parametrize("fault", ["missing", "extra", "shape", "damaged"])
def test_loading_is_strict(published, tmp_path, thin, fault):
    published.save_pretrained(tmp_path / "model", thin=thin)
    (file,) = (tmp_path / "model").glob("*.safetensors")
    weights, name = load_file(shutil.copy(file, tmp_path)), "decision_head.option_projection.bias"
    if fault == "missing":
        del weights[name]
    else:
        weights[name := name + "_extra" * (fault == "extra")] = torch.zeros(3)
    save_file(weights, file)
    if fault == "damaged":
        file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="model.* is damaged" if fault == "damaged" else name):
        OpenJevModel.from_pretrained(tmp_path / "model")


def test_every_remote_code_file_is_linked_into_the_package_and_the_hub_repository():
    code = {path.resolve() for path in (*ROOT.glob("*_openjev.py"), ROOT / "jev_infer.py")}
    for folder in ("openjev", "hub_repo"):
        assert {path.resolve() for path in (ROOT / folder).glob("*.py") if path.is_symlink()} == code
