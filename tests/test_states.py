"""Remembered states, against a model that forgets them."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model

from openjev import attention_openjev, states_openjev
from openjev.architectures_openjev import ADAPTERS

LONG = " ".join(f"{tiny.STATE} {number}" for number in range(11))
OTHER = {"late": {"type": "choice", "instructions": "Since when?", "criteria": ["Monday", "Friday"]}}


def plain(model, state, questions, **settings):
    forgetful = copy.deepcopy(model)
    forgetful.state_cache.max_bytes = 0
    answers = tiny.probabilities(forgetful.decide(state, questions, **settings))
    assert not len(forgetful.state_cache)
    return pytest.approx(answers, abs=1e-5)


def count_tokens(model, monkeypatch):
    sizes, run = [], model.runner.run
    monkeypatch.setattr(model.runner, "run", lambda pack: sizes.append(len(pack.ids)) or run(pack))
    return sizes


@pytest.mark.parametrize("model_type", [name for name in ADAPTERS if "qwen3_5" not in name])
def test_a_second_question_runs_only_its_own_tokens_and_gets_the_plain_answer(model_type, monkeypatch):
    monkeypatch.setattr(attention_openjev, "MAX_TILE", 100)
    model = tiny.model(model_type)
    expected = plain(model, LONG, tiny.QUESTIONS), plain(model, LONG, OTHER)
    sizes = count_tokens(model, monkeypatch)
    first = model.decide(LONG, tiny.QUESTIONS)
    assert tiny.probabilities(first) == expected[0]
    assert tiny.probabilities(model.decide(LONG, OTHER)) == expected[1]
    assert model.decide(LONG, tiny.QUESTIONS) == first
    state, questions, other, again = sizes
    assert state > questions == again > other


@pytest.mark.parametrize(
    ("backbone", "family"), [("qwen3_5_text", "branch"), ("gpt2", "branch"), ("bert", "entailment"), ("bert", "span")]
)
def test_what_cannot_go_on_from_a_state_keeps_none(backbone, family):
    model = tiny.model(backbone, family)
    model.decide(LONG, OTHER)
    assert not len(model.state_cache)


def test_a_request_of_several_passes_runs_its_state_once(monkeypatch):
    model = tiny.model("deberta-v2", nli=True)
    questions = {f"q{number}": tiny.QUESTIONS["team"] for number in range(20)}
    expected = plain(model, LONG, questions)
    sizes = count_tokens(model, monkeypatch)
    assert tiny.probabilities(model.decide(LONG, questions, token_budget=300)) == expected
    assert len(sizes) > 2
    assert sum(sizes) == model.systemone({"state": LONG, "questions": questions})["usage"]["input_tokens"]


def merge_an_adapter(model):
    get_peft_model(model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).merge_and_unload()


def take_a_step(model):
    model.get_input_embeddings().weight.grad = torch.ones_like(model.get_input_embeddings().weight)
    torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.parametrize(
    "change",
    [
        merge_an_adapter,
        take_a_step,
        lambda model: model.load_state_dict(tiny.model(seed=1).state_dict()),
        lambda model: model.backbone.layers[0].self_attn.v_proj.weight.data.mul_(2),
        lambda model: model.backbone.layers[0].self_attn.v_proj.weight.data[7].normal_(std=5),
        lambda model: model.backbone.layers[0].self_attn.v_proj.weight.data[:, 11].normal_(std=5),
        lambda model: get_peft_model(model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False)),
    ],
)
def test_a_change_of_weights_clears_the_states(change):
    model = tiny.model()
    before = tiny.probabilities(model.decide(LONG, OTHER))
    change(model)
    after = tiny.probabilities(model.decide(LONG, OTHER))
    assert after == plain(model, LONG, OTHER)
    assert after != pytest.approx(before, abs=1e-4)


def test_the_least_recent_state_goes_when_the_cache_is_full(monkeypatch):
    model = tiny.model("bert")
    first, second, third = (f"{mark} {LONG}" for mark in "abc")
    sizes = count_tokens(model, monkeypatch)
    model.decide(first, OTHER)
    model.state_cache.max_bytes = 2.5 * sizes[0] * 2 * 2 * 32 * 4  # keys and values, in 2 layers of 32 floats
    runs = []
    for state in (second, first, third, first, second):
        sizes.clear()
        model.decide(state, OTHER)
        runs.append(len(sizes))
    assert runs == [2, 1, 2, 1, 2]
    assert len(model.state_cache) == 2
    model.state_cache.max_bytes = 0
    model.decide("Hello", OTHER)
    assert not len(model.state_cache)


def test_a_state_in_windows_is_remembered_too():
    model = tiny.model("deberta-v2", nli=True, layout={"state_window": 100})
    assert tiny.probabilities(model.decide(LONG, OTHER)) == plain(model, LONG, OTHER)
    assert len(model.state_cache) == 1


def test_threads_share_the_states():
    model = tiny.model("deberta-v2")
    states = [f"{number % 10} {LONG}" for number in range(20)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda state: model.decide(state, OTHER), states))
    assert len(model.state_cache) == states_openjev.MOST_STATES
    assert [tiny.probabilities(own) for own in answers] == [plain(model, state, OTHER) for state in states]
