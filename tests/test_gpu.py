"""What only a CUDA device can show: half precision, graph replay and fla's kernels, each against the plain path."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import tiny
import torch
from transformers.utils.import_utils import is_flash_linear_attention_available

import openjev
from openjev import OpenJevModel, gated_delta_openjev
from openjev.packing_openjev import Batch
from openjev.questions_openjev import parse_request

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

BACKBONES = ["llama", "qwen3", "qwen3_5_text", "bert", "modernbert", "deberta-v2", "gpt2"]
KINDS = [(name, "branch") for name in BACKBONES] + [
    ("deberta-v2", "entailment"),
    ("modernbert", "marker"),
    ("deberta-v2", "span"),
]
REQUESTS = [{"state": "~" * length, "questions": tiny.QUESTIONS} for length in (1, 2, 3, 4, 5, 6, 253, 254, 255)]


@pytest.fixture(autouse=True, params=["0", "1"], ids=["plain", "kernels"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("OPENJEV_KERNELS", request.param)


def numbers(batch):
    return [p for answers in batch for p in tiny.probabilities(answers)]


def one_by_one(model):
    return numbers(model.decide(**request, truncate=True) for request in REQUESTS)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 0.02), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_small_and_large_passes_equal_the_cpu(kind, dtype, tolerance):
    model = tiny.model(*kind)
    expected = one_by_one(model)
    model.to("cuda", dtype)
    assert one_by_one(model) == pytest.approx(expected, abs=tolerance)
    assert numbers(model.decide_batch(REQUESTS * 3, truncate=True)) == pytest.approx(expected * 3, abs=tolerance)
    assert bool(model._graphs._captured) == (kind[0] != "gpt2")


@pytest.mark.parametrize("name", BACKBONES)
def test_gradients_equal_the_cpus(name):
    gradients = []
    for device in ("cpu", "cuda"):
        model = tiny.model(name).to(device)
        readings = [reading for request in REQUESTS for reading in model.encode(parse_request(request)).readings]
        model(Batch.of(readings), torch.zeros(len(readings), dtype=torch.long)).loss.backward()
        gradients.append(model.get_input_embeddings().weight.grad.cpu())
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_graphs_follow_changes_to_the_model():
    model = tiny.model("deberta-v2").cuda()

    def assert_current():
        expected = one_by_one(copy.deepcopy(model).cpu())
        assert one_by_one(model) == pytest.approx(expected, abs=1e-5)
        return expected

    seen = [assert_current()]
    projection = model.backbone.encoder.layer[0].attention.self.key_proj
    projection.weight.data.mul_(2)
    seen.append(assert_current())
    projection.weight.data = projection.weight.data * -1
    seen.append(assert_current())
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["key_proj"], init_lora_weights=False)).eval()
    seen.append(assert_current())
    with tuned.disable_adapter():
        assert one_by_one(model) == pytest.approx(seen[-2], abs=1e-5)
    assert len({round(values[0], 5) for values in seen}) == 4


def test_threads_share_graphs():
    model = tiny.model("deberta-v2")
    expected = one_by_one(model)
    model.cuda()
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(one_by_one, [model] * 16):
            assert found == pytest.approx(expected, abs=1e-5)


def test_the_default_on_a_gpu_is_float16_with_a_float32_head(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    for model in (openjev.load(tmp_path), OpenJevModel.from_pretrained(tmp_path, device_map="auto")):
        assert (model.device.type, model.backbone.dtype) == ("cuda", torch.float16)
        assert {parameter.dtype for parameter in model.decision_head.parameters()} == {torch.float32}
        assert one_by_one(model) == pytest.approx(one_by_one(tiny.model()), abs=0.02)


@pytest.mark.skipif(not is_flash_linear_attention_available(), reason="needs fla")
@pytest.mark.parametrize("kernels", ["1"], indirect=True)
def test_fla_equals_the_plain_recurrence(monkeypatch):
    model = tiny.model(tiny.backbone_config("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128))
    expected = one_by_one(model)
    monkeypatch.setattr(gated_delta_openjev.TreeRecurrence, "_by_chunks", None)
    assert numbers(model.to("cuda", torch.float16).decide_batch(REQUESTS * 2)) == pytest.approx(expected * 2, abs=0.02)
