"""Packed linear layers, against torch's own."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model

from openjev import products_openjev

pytestmark = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86")

ONEDNN, FBGEMM = "mkldnn::_linear_pointwise", "quantized::linear_dynamic_fp16"


@pytest.fixture(autouse=True)
def pack_tiny_layers(monkeypatch):
    monkeypatch.setattr(products_openjev, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(products_openjev, "MOST_TOKENS", 1000)
    monkeypatch.setattr(products_openjev, "MOST_ONEDNN_TOKENS", 1000)


def answers(model):
    return tiny.probabilities(model.decide(**tiny.REQUEST))


def plain(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products_openjev, "MOST_TOKENS", 0)
        return pytest.approx(answers(model), abs=1e-5)


def operations(work):
    with torch.profiler.profile() as profile:
        work()
    return {event.name for event in profile.events()}


def packed_layers(model):
    return [module for module in model.modules() if module in products_openjev._products]


@pytest.mark.parametrize(("stored", "kernel"), [(torch.float32, ONEDNN), (torch.float16, FBGEMM)])
@pytest.mark.parametrize(
    ("backbone", "family"),
    [("deberta-v2", "branch"), ("qwen3_5_text", "branch"), ("modernbert", "marker"), ("llama", "joint")],
)
def test_packed_layers_give_the_plain_answers_and_the_same_digits_each_time(backbone, family, stored, kernel):
    model = tiny.model(backbone, family).to(stored).float()
    first = answers(model)
    assert first == plain(model)
    assert first == answers(model)
    assert kernel in operations(lambda: answers(model))


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1e-6, 0.2, 1e3, 1e5])
def test_packing_keeps_the_precision_of_float32_at_any_scale(stored, scale):
    torch.manual_seed(0)
    weight = (torch.randn(300, 70) * scale).clamp(-torch.finfo(stored).max, torch.finfo(stored).max).to(stored).float()
    x, bias = torch.randn(2, 9, 140)[..., ::2], torch.randn(300) * scale
    exact = x.double() @ weight.double().T + bias
    assert (products_openjev._pack(weight)(x, bias) - exact).abs().max() < 1e-6 * exact.abs().max()


def layer(model):
    return model.backbone.layers[0].mlp.down_proj


def merge_an_adapter(model):
    get_peft_model(model, LoraConfig(target_modules=["down_proj"], init_lora_weights=False)).merge_and_unload()


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "change",
    [
        merge_an_adapter,
        lambda model: get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)),
        lambda model: model.load_state_dict(tiny.model(seed=1).state_dict()),
        lambda model: layer(model).weight.detach()[3, 8].fill_(50),
        lambda model: layer(model).weight.data[7].add_(5),
        lambda model: layer(model).weight.data[:, 11].normal_(std=20),
        lambda model: setattr(layer(model), "weight", torch.nn.Parameter(layer(model).weight * -5)),
        lambda model: torch.nn.utils.parametrizations.orthogonal(layer(model)),
    ],
)
def test_a_change_of_weights_is_seen(change, stored):
    model = tiny.model().to(stored).float()
    before = answers(model)
    change(model)
    assert answers(model) == plain(model)
    assert answers(model) != pytest.approx(before, abs=1e-4)


def test_an_adapter_that_unmerges_itself_within_a_pass_is_seen():
    model = tiny.model()
    before = plain(model)
    adapted = get_peft_model(model, LoraConfig(target_modules=["down_proj"], init_lora_weights=False))
    adapted.merge_adapter()
    assert answers(adapted) != before
    with adapted.disable_adapter():
        assert answers(adapted) == before


def test_outside_a_decision_the_layers_are_the_stock_ones():
    model = tiny.model()
    expected = answers(model)
    ids = torch.arange(5)[None]
    with torch.no_grad():
        assert not {ONEDNN, FBGEMM} & operations(lambda: model.backbone(ids))
    model.backbone(ids).last_hidden_state[..., 0].sum().backward()
    assert layer(model).weight.grad.any()
    assert answers(copy.deepcopy(model)) == expected
    assert torch.equal(pickle.loads(pickle.dumps(layer(model))).weight, layer(model).weight)


def test_the_copies_go_with_a_change_of_precision():
    model = tiny.model()
    answers(model)
    assert packed_layers(model.backbone)
    assert not packed_layers(model.bfloat16().backbone)
    assert answers(model) == plain(model)


def test_a_large_model_is_not_copied(monkeypatch):
    monkeypatch.setattr(products_openjev, "MOST_PACKED_WEIGHTS", 1000)
    model = tiny.model()
    assert answers(model) == plain(model)
    assert not packed_layers(model)


def test_threads_may_make_the_first_decision_together():
    model = tiny.model()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(answers, [model] * 8))
    assert results == [plain(model)] * 8
