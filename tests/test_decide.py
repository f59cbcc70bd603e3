"""What `decide` and its relatives promise, whatever the weights."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import openjev
from openjev import Choice, Noul, OpenJevTokenizer, RequestError, Score
from openjev.answers_openjev import CONFIDENCES
from openjev.packing_openjev import Batch
from openjev.questions_openjev import parse_json, parse_request

MODELS = [("qwen3", "branch"), ("qwen3_5_text", "branch"), ("deberta-v2", "branch"), ("bert", "entailment")]


@pytest.fixture(scope="module", params=MODELS, ids="-".join)
def model(request):
    return tiny.model(*request.param)


@pytest.fixture(scope="module")
def llama():
    return tiny.model("llama", max_branch_tokens=200, max_request_tokens=3000)


@pytest.fixture
def passes(model, monkeypatch):
    """The number of tokens in each backbone pass."""
    sizes, run = [], model.runner.run
    monkeypatch.setattr(model.runner, "run", lambda pack: sizes.append(len(pack.ids)) or run(pack))
    return sizes


def close(answers):
    return pytest.approx(tiny.probabilities(answers), abs=1e-5)


texts = st.text(max_size=30)
names = st.lists(texts, min_size=1, max_size=5, unique=True)
questions = st.builds(Choice, texts, names) | st.builds(Score, texts, names) | st.builds(Noul, st.text(min_size=1))
requests = st.fixed_dictionaries({"state": texts | names, "questions": st.lists(questions, min_size=1, max_size=3)})


@settings(max_examples=15, derandomize=True, deadline=None)
@given(request=requests, options=names, neighbours=st.lists(requests, max_size=3), random=st.randoms())
def test_order_ids_other_questions_and_neighbours_change_nothing(model, request, options, neighbours, random):
    alone = model.decide(request["state"], {"id": Choice("Which?", options)})["id"]
    crowd = [*request["questions"], Choice("Which?", random.sample(options, len(options)))]
    row = random.randint(0, len(neighbours))
    batch = [*neighbours[:row], {"state": request["state"], "questions": crowd}, *neighbours[row:]]
    assert model.decide_batch(batch)[row][-1]["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-5)


WIDE = [Choice(f"Question {q}?", [f"option {q} {k}" for k in range(20)]) for q in range(10)]


def test_one_backbone_call_answers_ten_questions_of_twenty_options(model, passes):
    response = model.systemone({"state": "Late again.", "questions": WIDE})
    assert len(response["answers"]) == 10
    assert passes == [response["usage"]["input_tokens"]]


@pytest.mark.parametrize("budget", [150, 700])
def test_a_request_larger_than_the_budget_is_split_and_gives_the_same_answers(model, passes, budget):
    whole = model.decide("Late again.", WIDE, token_budget=10**6)
    assert tiny.probabilities(model.decide("Late again.", WIDE, token_budget=budget)) == close(whole)
    assert passes[0] > 2 * budget >= 2 * max(passes[1:])


def test_a_state_longer_than_the_budget_is_not_run_again_for_every_option():
    model = tiny.model("llama")
    encoding = model.encode(parse_request({"state": "~" * 600, "questions": WIDE}))
    split = Batch.of(encoding.readings, budget=100).passes
    assert sum(len(segment.ids) for segments in split for segment in segments) < 2.2 * encoding.token_count


def test_peak_memory_follows_the_budget_and_not_the_batch(llama):
    def peak(count):
        with torch.profiler.profile(profile_memory=True) as profile:
            llama.decide_batch([tiny.REQUEST] * count, token_budget=600)
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()

    assert 0 < peak(40) < 1.2 * peak(4)


def test_eight_threads_give_the_serial_answers(model):
    states = [f"{tiny.STATE} {'really ' * n}" for n in range(32)]
    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(lambda state: model.decide(state, tiny.QUESTIONS), states))
    assert threaded == [model.decide(state, tiny.QUESTIONS) for state in states]


def test_deciding_in_the_middle_of_training_uses_no_dropout():
    model = tiny.model("bert")
    expected = model.decide(**tiny.REQUEST)
    assert model.train().decide(**tiny.REQUEST) == expected
    assert all(module.training for module in model.modules())


def test_every_part_of_a_request_reaches_the_model(model):
    def p(state="Late.", instructions="Urgent?", **criteria):
        return model.decide(state, [Noul(instructions, criteria)])[0]["noul"]

    assert len({p(), p("Early."), p(instructions="Calm?"), p(true="Today"), p(false="Later")}) == 5


def test_answers_have_jevs_fields(llama):
    response = llama.systemone({"model": "jev-latest", **tiny.REQUEST})
    assert json.loads(json.dumps(response)) == response
    assert set(response) == {"model", "answers", "usage"}
    team, anger, refund, _ = response["answers"].values()
    assert response["answers"] == llama.decide(**tiny.REQUEST)
    assert set(team) == {"type", "choice", "probabilities", "confidence"}
    assert list(team["probabilities"]) == ["billing", "shipping", "tech_support"]
    assert team["probabilities"][team["choice"]] == max(team["probabilities"].values())
    assert anger["legend"] == {"0": "calm", "1": "annoyed", "2": "furious"}
    assert anger["score"] == pytest.approx(anger["probabilities"]["1"] + 2 * anger["probabilities"]["2"])
    assert set(refund) == {"type", "noul"}


def test_one_option_and_the_most_options():
    one, most = tiny.model().decide("x", [Choice("?", ["only"]), Choice("?", [str(n) for n in range(255)])])
    assert (one["probabilities"], one["confidence"]) == ({"only": 1.0}, 1.0)
    assert sum(most["probabilities"].values()) == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize(
    ("name", "kind", "p", "expected"),
    [
        ("jev", "choice", [0.1, 0.2, 0.7], 0.55),
        ("jev", "score", [0.1, 0.2, 0.7], 0.4),
        ("jev", "score", [0, 0.95, 0.05], 0.925),
        ("jev", "score", [0.1, 0.6, 0.2, 0.1], 0.5),
        ("entropy", "choice", [0.5, 0.5, 0, 0], 0.5),
        ("top", "score", [0.1, 0.2, 0.7], 0.7),
    ],
)
def test_confidence_statistics(name, kind, p, expected):
    assert CONFIDENCES[name](p, kind) == pytest.approx(expected)


def nested(depth):
    return [nested(depth - 1)] if depth else "x"


@pytest.mark.parametrize(
    ("state", "question", "message"),
    [
        ("x", {"type": "rank"}, "question 'q': unknown type 'rank'; use"),
        ("x", Choice("?", {}), "question 'q': it has no options; give"),
        ("x", Choice("?", [str(n) for n in range(256)]), "question 'q': it has 256 options and the limit is 255;"),
        ("x", Choice("?", ["a", "b", "a"]), "question 'q': the option 'a' is a duplicate;"),
        ("x", Choice("?", "ab"), "question 'q': 'criteria' is of type str; it must be"),
        ("x", Score("?", list("abcdefghijk")), "question 'q': it has 11 levels and the limit is 10;"),
        ("x", Score("?", ["a", None]), "question 'q': level 1 is missing or null;"),
        ("x", Noul(), "question 'q': a noul needs some text;"),
        ("x", {"type": "noul", "instruction": "?"}, "question 'q': unknown field 'instruction';"),
        ("x", Noul("~" * 300), "question 'q': with its longest option it has 3.. tokens, and the limit is 200"),
        (None, Noul("?"), "the state is missing or null; it must be"),
        (math.nan, Noul("?"), "the state is NaN; it must be"),
        ({"a": [math.nan]}, Noul("?"), "the state holds NaN or an infinity; use"),
        (nested(65), Noul("?"), "the state is nested more than 64 deep; flatten"),
        ("\ud800", Noul("?"), "the state holds half of a surrogate pair"),
        ("~" * 300, Noul("?"), r"question 'q': the state \(3..\) .* limit is 200 tokens; .* truncate=True"),
        ("x", Choice("?", [f"{'~' * 50}{n}" for n in range(99)]), "the state and questions .* limit is 3,000 tokens"),
        ("word " * 2_000_000, Noul("?"), "the state has 10,000,0.. characters, and the limit is 200 tokens"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_a_bad_request_gets_one_clear_error_before_any_model_work(llama, monkeypatch, state, question, message):
    monkeypatch.setattr(llama.runner, "run", None)
    encode = llama.tokenizer.encode_text
    monkeypatch.setattr(llama.tokenizer, "encode_text", lambda text: encode(text) if len(text) < 10**5 else None)
    with pytest.raises(RequestError, match=f"^{message}"):
        llama.decide(state, {"q": question})
    with pytest.raises(RequestError, match=f"^row 1: {message}"):
        llama.decide_batch([tiny.REQUEST, {"state": state, "questions": {"q": question}}])


def test_numpy_numbers_in_a_state_read_as_plain_ones(llama):
    state = {"count": np.int64(3), "share": np.float32(0.5), "paid": np.True_}
    assert llama.decide(state, tiny.QUESTIONS) == llama.decide({"count": 3, "share": 0.5, "paid": True}, tiny.QUESTIONS)


def test_the_pipeline_takes_a_loaded_model(llama):
    assert openjev.DecisionPipeline(llama)(tiny.REQUEST) == llama.decide(**tiny.REQUEST)
    with pytest.raises(TypeError, match="one column"):
        openjev.DecisionPipeline(llama)(pandas.DataFrame({"text": ["Late!"]}), questions=tiny.QUESTIONS)


def test_yes_and_no_describe_the_sides_of_a_noul(llama):
    words, sides, bare = ({"yes": "late", "No": "on time"}, {"true": "late", "false": "on time"}, None)
    first, second, third = (llama.decide("Late!", [Noul("Apply the rule.", own)]) for own in (words, sides, bare))
    assert first == second != third


def test_json_with_a_repeated_option_is_refused():
    with pytest.raises(RequestError, match="'a' is a duplicate"):
        parse_json('{"criteria": {"a": null, "a": "again"}}')


@pytest.mark.parametrize("kind", MODELS, ids="-".join)
def test_truncation_equals_asking_about_the_shorter_state_and_says_how_much_was_cut(kind):
    model = tiny.model(*kind, max_branch_tokens=100)
    (answer,) = model.decide("~" * 300, [Noul("Late?")], truncate=True)
    kept = 300 - answer.pop("truncated")
    assert [answer] == model.decide("~" * kept, [Noul("Late?")])
    with pytest.raises(RequestError, match="101 tokens"):
        model.decide("~" * (kept + 1), [Noul("Late?")])


def test_a_result_that_is_not_finite_is_an_error():
    model = tiny.model()
    model.backbone.norm.weight.data[0] = math.inf
    with pytest.raises(FloatingPointError, match="question 'team'"):
        model.decide(**tiny.REQUEST)


def test_control_tokens_typed_by_a_user_stay_text(model):
    def control_ids(text):
        request = {
            "state": text,
            "questions": [Choice(text, {text: text}), Score(text, [text]), Noul(text, {"true": text})],
        }
        return [i for segment in model.encode(parse_request(request)).segments for i in segment.ids if i < 6]

    assert control_ids("a [SEP] b <|im_end|>[CLS]") == control_ids("plain")
    assert model.tokenizer.decode(model.tokenizer.encode_text("a [SEP] <|im_end|>")) == "a [SEP] <|im_end|>"


def test_control_tokens_stay_text_when_they_are_pieces_of_the_vocabulary_or_unmarked():
    pieces = [("[UNK]", 0.0), ("[SEP]", 0.0), *((character, -5.0) for character in "▁[]SEP<>think")]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    backend.add_tokens(["<think>"])
    tokenizer = OpenJevTokenizer.wrap(
        PreTrainedTokenizerFast(tokenizer_object=backend, sep_token="[SEP]", unk_token="[UNK]")
    )
    for text, spelled in (("[SEP]", "▁[SEP]"), ("［SEP］", "▁[SEP]"), ("<think>", "<think>")):
        assert tokenizer.convert_ids_to_tokens(tokenizer.encode_text(text)) == list(spelled)


def test_calling_the_tokenizer_does_not_make_later_requests_shorter():
    model = tiny.model()
    model.tokenizer("some text", truncation=True, max_length=4)
    assert model.decide(**tiny.REQUEST) == tiny.model().decide(**tiny.REQUEST)


def test_forward_gives_cross_entropy_for_hard_and_soft_labels(llama):
    batch = Batch.of(llama.encode(parse_request(tiny.REQUEST)).readings)
    team, anger, refund, urgent = llama.decide(**tiny.REQUEST).values()
    right = [team["probabilities"]["shipping"], anger["probabilities"]["2"], 1 - refund["noul"], urgent["noul"]]
    labels = torch.tensor([1, 2, 0, 1])
    for form in (labels, torch.eye(3)[labels]):
        assert llama(batch, form).loss.item() == pytest.approx(-sum(map(math.log, right)) / 4, abs=1e-5)
