"""The span, marker and joint families on new backbones, against plain torch, and tournaments."""

import itertools

import numpy as np
import pytest
import released
import tiny
import torch
from safetensors.torch import load_file, save_file

import openjev
from openjev import Choice, Noul, RequestError
from openjev.attention_openjev import Tiling
from openjev.graphs_openjev import round_up
from openjev.inputs_openjev import flatten, plan_inputs, unflatten
from openjev.packing_openjev import Batch
from openjev.questions_openjev import QUESTION_TYPES, parse_request

OTHER = {"state": {"n": [1, 2]}, "questions": [{"type": "choice", "options": ["a", "", "a longer name"]}]}
HEADS = {"span": {}, "marker": {}, "joint": {"width": 16, "heads": 2, "feedforward": 24}}


def fresh(family, backbone="modernbert", **settings):
    return tiny.model(backbone, family, **{"head": HEADS[family]} | settings)


def readings_of(model, *requests):
    return [reading for request in requests for reading in model.encode(parse_request(request)).readings]


def stock_hidden(model, segment):
    return model.backbone.base_model(torch.tensor([segment.ids])).last_hidden_state[0]


@pytest.mark.parametrize("layers", [0, 1, 2])
def test_marker_head_equals_torchs_encoder_layers_with_several_attention_heads(layers):
    model = fresh("marker", tiny.backbone_config("modernbert", hidden_size=128), head={"layers": layers})
    head, readings = model.decision_head, readings_of(model, tiny.REQUEST, OTHER)
    stock = [torch.nn.TransformerEncoderLayer(128, 2, 512, norm_first=True).eval() for _ in head.layers]
    for theirs, ours in zip(stock, head.layers, strict=True):
        theirs.load_state_dict(ours.state_dict())
    for reading, logits in zip(readings, model(Batch.of(readings)).logits, strict=True):
        x = stock_hidden(model, reading.row) + head.type_emb.weight[QUESTION_TYPES.index(reading.type)]
        x = torch.nn.Sequential(*stock)(x)
        expected = head.scorer(x[torch.tensor(reading.row.ids) == model.tokenizer.mask_token_id])[:, 0]
        torch.testing.assert_close(logits[: len(expected)], expected)


@pytest.mark.parametrize(("pool", "inputs"), [("q-opt", 3), ("opt", 1)])
def test_the_span_formats_other_poolings_read_the_markers(pool, inputs, tmp_path):
    folder = released.copy("bert4jev", tmp_path)
    released.change(folder / "open_jev_config.json", pool=pool)
    head = {name: tensor.float() for name, tensor in load_file(folder / "head.safetensors").items()}
    head["0.weight"] = head["0.weight"][:, : 48 * inputs].contiguous()
    save_file(head, folder / "head.safetensors")
    model = released.load(folder)
    (reading,) = readings_of(model, {"state": "ok", "questions": [Choice("Which?", ["a", "b c"])]})
    hidden, ids = stock_hidden(model, reading.question.segment), torch.tensor(reading.question.segment.ids)
    u, v = (hidden[ids == model.tokenizer.convert_tokens_to_ids(marker)] for marker in ("[Q]", "[OPT]"))
    x = torch.cat([u.expand_as(v), v, u * v], dim=1) if pool == "q-opt" else v
    expected = torch.nn.functional.gelu(x @ head["0.weight"].T + head["0.bias"]) @ head["2.weight"][0] + head["2.bias"]
    torch.testing.assert_close(model(Batch.of([reading])).logits[0], expected)


@pytest.mark.parametrize("backbone", ["deberta-v2", "llama", "distilbert"])
@pytest.mark.parametrize("family", HEADS)
def test_a_fresh_head_gives_the_same_logits_in_any_batch_and_trains_every_weight(family, backbone):
    model = fresh(family, backbone)
    readings = readings_of(model, tiny.REQUEST, OTHER)
    alone = [row for r in (tiny.REQUEST, OTHER) for row in model(Batch.of(readings_of(model, r))).logits]
    gpu_plan = plan_inputs(Batch.of(readings), model.runner.plan, model.runner.causal, Tiling.STACKED, {})
    output = model(Batch.of(readings), torch.zeros(len(readings), dtype=torch.long))
    for logits in (output.logits, model(Batch.of(readings, 50)).logits, model._logits(unflatten(*flatten(gpu_plan)))):
        torch.testing.assert_close(logits, torch.stack(alone), atol=2e-5, rtol=1e-5)
    output.loss.backward()
    assert all(parameter.grad is not None for parameter in model.decision_head.parameters())
    assert model.get_input_embeddings().weight.grad.abs().max() > 0


@pytest.mark.parametrize("family", HEADS)
def test_a_fresh_model_reads_descriptions_and_long_options_and_reloads(family, tmp_path):
    model = fresh(family)
    asked = [[Choice("Which?", {"a": "word " * 60 + end, "b": None})] for end in ("card", "order")]
    first, second = (tiny.probabilities(model.decide(tiny.STATE, questions)) for questions in asked)
    assert abs(first[0] - second[0]) > 1e-5
    model.save_pretrained(tmp_path)
    assert tiny.probabilities(released.load(tmp_path).decide(tiny.STATE, asked[0])) == pytest.approx(first, abs=1e-6)


@pytest.mark.parametrize("name", [*HEADS, "bert4jev", "laya", "clef", "openjev-4b"])
def test_the_trainer_teaches_fresh_heads_and_releases(name, tmp_path):
    model = fresh(name) if name in HEADS else released.golden(name)
    question = Choice("Which?", ["card", "mail"])
    rows = [{"state": word, "questions": {"q": question}, "answers": {"q": "mail"}} for word in ("card", "mail")]
    readings, labels = readings_of(model, *rows), torch.tensor([1, 1])
    before, settings = model(Batch.of(readings), labels).loss.item(), (model.config.layout, model.config.head)
    arguments = openjev.DecisionTrainingArguments(
        str(tmp_path), max_steps=12, learning_rate=2e-3, use_cpu=True, bf16=False, save_strategy="no", report_to=[]
    )
    openjev.DecisionTrainer(model, arguments, train_dataset=openjev.read_examples(rows)).train()
    assert model.eval()(Batch.of(readings), labels).loss.item() < before - 0.01
    assert (model.config.layout, model.config.head) == settings


def test_marker_passes_of_about_one_length_share_a_graph_and_ignore_its_filler():
    model, outlines = fresh("marker"), set()
    for state in ("a", "a b c"):
        batch = Batch.of(readings_of(model, {"state": state, "questions": [Choice("Which?", ["a", "b"])]}))
        flat, outline = flatten(
            plan_inputs(round_up(batch, Tiling.STACKED), model.runner.plan, False, Tiling.STACKED, {})
        )
        torch.testing.assert_close(model._logits(unflatten(flat, outline)), model(batch).logits)
        outlines.add(outline)
    assert len(outlines) == 1


@pytest.mark.parametrize(
    ("family", "layout"), [("marker", {}), ("marker", {"parallel": True}), ("span", {}), ("joint", {})]
)
def test_order_matters_exactly_where_a_layout_says_so(family, layout):
    model = fresh(family, layout=layout)
    orders = itertools.permutations(["card", "an order", "mail on Monday"])
    found = [model.decide(tiny.STATE, [Choice("Which?", order)])[0]["probabilities"]["card"] for order in orders]
    assert (np.ptp(found) > 1e-5) == model.layout.order_matters


def test_the_parallel_layout_is_refused_where_lanes_cannot_be_kept_apart():
    for backbone in ("distilbert", "llama"):
        with pytest.raises(ValueError, match="parallel layout"):
            fresh("marker", backbone, layout={"parallel": True})


def test_laya_cuts_options_and_prompts_only_on_request_and_counts_the_cut():
    model = released.golden("laya")

    def size(text):
        return len(model.tokenizer.encode_text(text))

    long = "word " * 200
    names = [f"option number {n}" for n in range(40)]
    with pytest.raises(RequestError, match="tournament"):
        model.decide("ok", [Choice("Which?", names)])
    for question, kept, whole in [
        (
            Choice("Which?", [long]),
            size("choice question: Which?") + 49,
            size("choice question: Which?") + 1 + size(f" {long}"),
        ),
        (Choice(long, ["a"]), 192, size(f"choice question: {long}") + 1 + size(" a")),
        (
            Choice("Which?", names),
            size("choice question: Which?") + 160,
            size("choice question: Which?") + sum(1 + size(f" {n}") for n in names),
        ),
    ]:
        with pytest.raises(RequestError, match="truncate=True"):
            model.decide("", [question])
        response = model.systemone({"state": "", "questions": {"q": question}}, truncate=True)
        assert response["usage"]["input_tokens"] == kept + 4
        assert response["answers"]["q"]["truncated"] == whole - kept
    with pytest.raises(RequestError, match="tournament"):  # Here a cut would take markers with it.
        model.decide("ok", [Choice("Which?", [f"option number {n}" for n in range(200)])], truncate=True)


def test_a_shared_row_gives_up_state_for_questions_but_never_cuts_them():
    model = released.golden("bert4jev")
    request = {"state": "word " * 60, "questions": {"q": Choice("Which?", [f"name {n}" for n in range(80)])}}
    with pytest.raises(RequestError, match="truncate=True"):
        model.systemone(request)
    assert model.systemone(request, truncate=True)["usage"]["input_tokens"] == 512
    with pytest.raises(RequestError, match="tournament"):
        model.decide("ok", [Choice("Which?", [f"name {n}" for n in range(250)])], truncate=True)


@pytest.mark.parametrize("name", ["laya", "bert4jev"])
def test_a_tournament_equals_its_rounds_asked_one_by_one(name):
    model, names = released.golden(name), [f"n{n}" for n in range(300)]
    left = names
    while len(left) > 16:
        count = -(-len(left) // 16)
        groups = [left[i * len(left) // count : (i + 1) * len(left) // count] for i in range(count)]
        left = [model.decide("ok", [Choice("Which?", group)])[0]["choice"] for group in groups]
    small = {"type": "noul", "instructions": "Fine?"}
    expected = model.decide("ok", {"wide": Choice("Which?", left), "small": small})
    expected["wide"]["eliminated"] = [name for name in names if name not in left]
    assert model.tournament("ok", {"wide": Choice("Which?", names), "small": small}) == expected
    assert len(left) == 2
    with pytest.raises(ValueError, match="group_size"):
        model.tournament("ok", [small], group_size=1)


def test_a_model_that_reads_no_criteria_refuses_a_noul_that_has_nothing_else():
    with pytest.raises(RequestError, match="give it instructions"):
        tiny.model("bert", "span", layout={"descriptions": False}).decide("ok", [Noul(None, {"true": "A refund"})])


def test_a_tournament_promises_nothing_about_the_options_that_lost_early():
    fitted = {"thresholds": {"default": 0.0}, "set_thresholds": {"default": 1.0}}
    questions = [Choice("Which?", list("abcd")), Choice("Which?", list("ab"))]
    wide, narrow = tiny.model(calibration=fitted).tournament("ok", questions, group_size=2)
    assert (wide["abstained"], wide["prediction_set"]) == (True, [wide["choice"], *wide["eliminated"]])
    assert (narrow["abstained"], narrow["prediction_set"]) == (False, [narrow["choice"]])


def test_a_tournament_reports_a_cut_in_any_round():
    model = released.golden("laya")
    (answer,) = model.tournament("ok", [Choice("Which?", ["a", "b", "c", "word " * 60])], group_size=2, truncate=True)
    assert answer["truncated"] == len(model.tokenizer.encode_text(" " + "word " * 60)) - 48
