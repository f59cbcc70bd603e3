"""One contract for every backbone: the packed pass equals one row per branch."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
import tiny
import torch
from transformers import AutoModelForSequenceClassification
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule as recurrence

from openjev import attention_openjev
from openjev.architectures_openjev import ADAPTERS
from openjev.attention_openjev import Tiling, TreeAttention, plan_tree
from openjev.inputs_openjev import flatten, unflatten
from openjev.packing_openjev import Batch, Reading, Segment
from openjev.questions_openjev import parse_request

OTHER = {"state": {"n": [1, 2]}, "questions": [{"type": "choice", "options": ["a", "", "a longer name"]}]}
CASES = [(name, False) for name in (*ADAPTERS, "gpt2") if name != "qwen3_5"] + [
    (name, True) for name in ("bert", "deberta-v2", "modernbert")
]


def readings_of(model, *requests):
    return [reading for request in requests for reading in model.encode(parse_request(request)).readings]


def assert_equals_oracle(model, readings, budget=float("inf")):
    stock = oracle.stock_copy(model)
    packed = [row[: len(r.options)] for row, r in zip(model(Batch.of(readings, budget)).logits, readings, strict=True)]
    plain = [oracle.branch_logits(stock, reading) for reading in readings]
    torch.testing.assert_close(torch.cat(packed), torch.cat(plain), atol=1e-5, rtol=1e-5)
    assert torch.cat(plain).std() > 0.05

    for logits in (packed, plain):
        (-sum(row.log_softmax(0)[0] for row in logits) / len(logits)).backward()
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if theirs.grad is not None:
            assert (ours.grad - theirs.grad).abs().max() <= 1e-5 * max(1, theirs.grad.abs().max()), name
    assert model.get_input_embeddings().weight.grad.abs().max() > 1e-3


@pytest.mark.parametrize(("model_type", "nli"), CASES)
def test_packed_logits_and_gradients_equal_one_row_per_branch(model_type, nli):
    model = tiny.model(model_type, nli=nli)
    assert_equals_oracle(model, readings_of(model, tiny.REQUEST, OTHER))


@pytest.mark.parametrize("model_type", ["bert", "deberta-v2", "modernbert"])
@pytest.mark.parametrize("tiling", [Tiling.EXACT, Tiling.STACKED])
def test_a_state_in_windows_equals_a_dense_mask(model_type, tiling, monkeypatch):
    for name, value in {"MIN_TILE": 4, "MAX_TILE": 16, "GPU_DENSE_TOKENS": 4}.items():
        monkeypatch.setattr(attention_openjev, name, value)
    monkeypatch.setattr(Tiling, "best", lambda *_: tiling)
    config = tiny.backbone_config(model_type, nli=True, max_relative_positions=4096)
    model = tiny.model(config, layout={"state_window": 20})
    assert_equals_oracle(model, readings_of(model, tiny.REQUEST | {"state": tiny.STATE * 3}, OTHER))


def test_windows_close_at_the_end_of_a_sentence():
    model = tiny.model("bert", layout={"state_window": 10})
    [word], [stop] = (model.tokenizer.encode_text(text) for text in "a.")
    state = [stop if index in (6, 8, 12) else word for index in range(25)]
    assert model.layout.windows(state) == [1] * 9 + [2] * 8 + [3] * 8
    assert model.layout.windows(state[:10]) is None


@pytest.mark.parametrize("size", [1, 7, 512])
def test_no_window_is_too_long_or_a_short_remnant(size):
    model, rng = tiny.model("bert", layout={"state_window": size}), np.random.default_rng(0)
    [word], [stop] = (model.tokenizer.encode_text(text) for text in "a.")
    for length in (size + 1, 2 * size + 1, 4 * size + 3, *rng.integers(size + 1, 9 * size, 20)):
        lengths = np.bincount(model.layout.windows(rng.choice([word, stop], length, p=[0.9, 0.1]).tolist()))[1:]
        assert lengths.sum() == length
        assert size / 3 <= lengths.min() <= lengths.max() <= size


def test_the_work_on_a_state_in_windows_grows_with_its_length():
    def pairs(windows):
        lanes = np.array([0, *np.repeat(np.arange(windows) + 1, 400), 0])
        tree = plan_tree([len(lanes)], [None], np.arange(len(lanes)), False, Tiling.EXACT, lanes=lanes)
        return sum(tile.queries.size * tile.keys.size for tile in tree.tiles)

    assert pairs(20) == pytest.approx(10 * pairs(2), rel=0.01)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_text", "deberta-v2", "modernbert"])
def test_a_state_of_several_tiles_split_over_several_passes(model_type, monkeypatch):
    monkeypatch.setattr(attention_openjev, "MAX_TILE", 16)
    monkeypatch.setattr(attention_openjev, "CACHED_SCORES", 1500)
    monkeypatch.setattr(attention_openjev, "RECOMPUTED_KEYS", 40)
    model = tiny.model(model_type)
    readings = readings_of(model, tiny.REQUEST, OTHER)
    assert len(Batch.of(readings, 40).passes) > 1
    assert_equals_oracle(model, readings, budget=40)


@pytest.mark.parametrize("seed", range(3))
def test_gated_delta_with_segments_shorter_than_the_convolution_and_longer_than_a_chunk(seed):
    rng = np.random.default_rng(seed)

    def segment(parent=None):
        return Segment(rng.integers(6, 400, rng.choice([1, 1, 2, 3, 20, 63, 64, 65, 140])).tolist(), parent)

    stems = [segment(root) for root in (segment(), segment(), segment()) for _ in range(2)]
    readings = [Reading("choice", stem.span(-1), [segment(stem).span(-1) for _ in range(3)]) for stem in stems]
    assert_equals_oracle(tiny.model("qwen3_5_text"), readings)


def test_the_schedule_for_fla_carries_each_state_to_its_children(monkeypatch):
    def rule(*tensors, initial_state, output_final_state, cu_seqlens, **options):
        """fla's interface, on Transformers' token-by-token recurrence."""
        results = []
        for index, (start, stop) in enumerate(pairwise(cu_seqlens)):
            query, key, *rest = (tensor[:, start:stop] for tensor in tensors)
            state = None if initial_state is None else initial_state[index, None]
            query, key = query.repeat_interleave(2, dim=2), key.repeat_interleave(2, dim=2)
            results.append(recurrence(query, key, *rest, initial_state=state, output_final_state=True, **options))
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs, dim=1), torch.cat(states) if output_final_state else None

    model = tiny.model("qwen3_5_text")
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=rule))
    monkeypatch.setattr(type(model.runner), "_suits_fla", lambda *arguments: True)
    monkeypatch.setattr("openjev.gated_delta_openjev.TreeRecurrence._by_chunks", None)
    assert_equals_oracle(model, readings_of(model, tiny.REQUEST, OTHER))


def test_deberta_with_its_own_position_projections_and_absolute_positions():
    settings = {"share_att_key": False, "position_biased_input": True, "type_vocab_size": 2}
    model = tiny.model(tiny.backbone_config("deberta-v2", **settings))
    assert_equals_oracle(model, readings_of(model, tiny.REQUEST))


@pytest.mark.parametrize(
    ("model_type", "wide"), [("qwen3", {"sliding_window": 999}), ("modernbert", {"local_attention": 999})]
)
def test_the_sliding_window_of_these_tests_matters(model_type, wide):
    narrow, unbounded = tiny.model(model_type), tiny.model(tiny.backbone_config(model_type, **wide))
    answers = [tiny.probabilities(model.decide(**tiny.REQUEST)) for model in (narrow, unbounded)]
    assert np.abs(np.subtract(*answers)).max() > 1e-3


@pytest.mark.parametrize("model_type", ["llama", "deberta-v2", "bert", "qwen3_5_text"])
def test_gradient_checkpointing_gives_the_same_gradients(model_type):
    gradients = []
    for checkpointing in (False, True):
        model = tiny.model(model_type).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(1)
        model(Batch.of(readings_of(model, tiny.REQUEST)), torch.tensor([0, 2, 1, 0])).loss.backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("model_type", ["llama", "bert", "deberta-v2"])
def test_the_backbone_still_works_on_its_own_with_padding(model_type):
    model = tiny.model(model_type)
    stock = oracle.stock_copy(model)
    model.decide(**tiny.REQUEST)
    inputs = {"input_ids": torch.tensor([[7, 8, 9], [7, 9, 0]]), "attention_mask": torch.tensor([[1, 1, 1], [1, 1, 0]])}
    torch.testing.assert_close(
        model.backbone(**inputs)[0][:, :2], stock.backbone(**inputs)[0][:, :2], atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    "config",
    [
        *(tiny.backbone_config(name, nli=True) for name in ("bert", "deberta-v2", "distilbert", "llama")),
        tiny.backbone_config("deberta-v2", nli=True, conv_kernel_size=3),
        tiny.backbone_config("modernbert", nli=True, classifier_pooling="cls"),
        tiny.backbone_config("modernbert", nli=True, classifier_pooling="mean"),
        tiny.backbone_config("roberta", nli=True),
        tiny.backbone_config("xlm-roberta", nli=True),
    ],
    ids=lambda config: config.model_type,
)
def test_entailment_equals_the_stock_classifier_on_each_pair(config):
    model = tiny.model(config, "entailment")
    stock = AutoModelForSequenceClassification.from_config(config).eval()
    stock.load_state_dict(model.backbone.state_dict())

    def odds(hypothesis):
        inputs = tiny.tokenizer()(tiny.STATE, hypothesis, return_tensors="pt")
        if getattr(config, "type_vocab_size", 0) < 2:
            del inputs["token_type_ids"]
        return stock(**inputs).logits.softmax(1)[0, 1].logit().exp().item()

    team = [odds(f"Which team? The answer is {name}.") for name in ("billing: Charges", "tech support")]
    refund = odds("They want a refund.")
    questions = [
        {"type": "choice", "instructions": "Which team?", "criteria": {"billing": "Charges", "tech_support": None}},
        {"type": "noul", "instructions": "They want a refund."},
    ]
    expected = [team[0] / sum(team), team[1] / sum(team), refund / (1 + refund)]
    assert tiny.probabilities(model.decide(tiny.STATE, questions)) == pytest.approx(expected, abs=1e-5)


def test_an_encoder_that_takes_no_tree_mask_is_pointed_to_the_span_family():
    with pytest.raises(ValueError, match=r"distilbert encoder .* family='span'"):
        tiny.model("distilbert")


def test_the_entailment_family_needs_an_entailment_label():
    with pytest.raises(ValueError, match="no NLI model"):
        tiny.model(tiny.backbone_config("bert"), "entailment")


@pytest.mark.parametrize("write", [lambda w: w.data.add_(0.1), lambda w: w.detach()[3, 5].add_(9)])
def test_deberta_projects_its_relative_table_again_when_a_weight_changes(write):
    used, fresh = tiny.model("deberta-v2"), tiny.model("deberta-v2")
    before = used.decide(**tiny.REQUEST)
    for model in (used, fresh):
        write(model.backbone.encoder.layer[0].attention.self.key_proj.weight)
    assert used.decide(**tiny.REQUEST) == fresh.decide(**tiny.REQUEST) != before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["qwen3", "deberta-v2", "modernbert"])
def test_a_tiny_row_beside_long_ones_stays_finite_in_half_precision(model_type, dtype):
    model = tiny.model(model_type)
    requests = [{"state": "~" * length, "questions": tiny.QUESTIONS} for length in (1, 253, 254, 255)]
    if model_type != "qwen3":
        assert [len(readings_of(model, r)[0].question.segment.parent.ids) for r in requests] == [3, 255, 256, 257]
    exact = model.decide_batch(requests)
    rounded = model.to(dtype).decide_batch(requests, token_budget=4096)
    assert {parameter.dtype for parameter in model.decision_head.parameters()} == {torch.float32}
    for ours, theirs in zip(rounded, exact, strict=True):
        assert tiny.probabilities(ours) == pytest.approx(tiny.probabilities(theirs), abs=0.1)


@pytest.mark.parametrize("tiling", [Tiling.EXACT, Tiling.STACKED])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_tiles_equal_a_dense_mask_on_random_forests(seed, causal, tiling):
    rng = np.random.default_rng(seed)
    lengths, parents, ancestors, path = [], [], [], []
    for index in range(60):
        path = path[: rng.integers(0, 4)]
        lengths.append(int(rng.choice([1, 3, 20, 70, 600], p=[0.2, 0.4, 0.25, 0.12, 0.03])))
        parents.append(path[-1] if path else None)
        ancestors.append(path := [*path, index])
    positions = np.concatenate(
        [sum(lengths[a] for a in line[:-1]) + np.arange(lengths[line[-1]]) for line in ancestors]
    )
    owner = np.repeat(np.arange(60), lengths)
    related = np.array([[other in line for other in range(60)] for line in ancestors])
    sees = torch.tensor(related[owner][:, owner] & (np.abs(positions[:, None] - positions) < 50))
    query, key, value = torch.randn(3, len(owner), 2, 4, generator=torch.manual_seed(seed))
    scores = torch.einsum("ihd,jhd->hij", query, key).masked_fill(~(sees.tril() if causal else sees), -torch.inf)
    expected = torch.einsum("hij,jhd->ihd", (scores / 2).softmax(2), value)

    tree = unflatten(*flatten(plan_tree(lengths, parents, positions, causal, tiling)))
    torch.testing.assert_close(TreeAttention(tree)(query, key, value, window=50), expected, atol=1e-5, rtol=0)


def test_long_rope_is_held_to_the_length_at_which_no_row_rescales_another():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 128}
    rotary = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors}
    model = tiny.model(tiny.backbone_config("llama", rope_parameters=rotary, head_dim=8, max_position_embeddings=512))
    assert model.config.max_branch_tokens == 128
