"""Every released format gives its own runtime's token ids and probabilities, before and after `openjev convert`."""

import pytest
import released
from released import distance

from openjev import RequestError
from openjev.cli import main
from openjev.questions_openjev import parse_request

TOLERANCE = 1e-5
FORMS = [(name, form) for name in released.CHECKPOINTS for form in ("release", "openjev")]
FORMS += [(name, "laya") for name in released.CHECKPOINTS if name.startswith("laya")]


@pytest.fixture(scope="module", params=FORMS, ids="-as-".join)
def loaded(request, tmp_path_factory):
    name, form = request.param
    scratch = tmp_path_factory.mktemp(name)
    folder, subfolder = released.copy(name, scratch), released.CHECKPOINTS[name][1]
    if form == "release":
        return released.load(folder, subfolder=subfolder), released.cases(name)
    command = ["convert", "--model", str(folder), "--output", str(scratch / "out"), "--to", form]
    assert main(command + (["--subfolder", subfolder] if subfolder else [])) == 0
    return released.load(scratch / "out"), released.cases(name)


def flagged(cases, flag):
    return [case for case in cases if case.get(flag)]


def ordinary(cases):
    return [case for case in cases if not any(map(case.get, ("truncated", "control_tokens", "extensions")))]


def token_ids(model, request, truncate=False):
    """In the form that the goldens of this family have."""
    request = parse_request(request)
    encoding = model.encode(request, truncate)
    readings = {question.id: reading for question, reading in zip(request.questions, encoding.readings, strict=True)}
    if model.config.family == "marker":
        return {key: reading.row.ids for key, reading in readings.items()}
    if model.config.family != "branch":
        (row,) = encoding.segments
        return row.ids
    questions = {
        key: {"question": reading.question.segment.ids, "options": [span.segment.ids for span in reading.options]}
        for key, reading in readings.items()
    }
    return {"state": encoding.segments[0].ids, "questions": questions}


def test_ordinary_cases_alone_and_in_mixed_batches(loaded):
    model, cases = loaded[0], ordinary(loaded[1])
    requests = [case["request"] for case in cases]
    assert [token_ids(model, request) for request in requests] == [case["token_ids"] for case in cases]
    alone = [model.systemone(request)["answers"] for request in requests]
    for results in (
        alone,
        model.decide_batch(requests, token_budget=10**6),
        model.decide_batch(requests, token_budget=90),
    ):
        for case, answers in zip(cases, results, strict=True):
            assert distance(answers, case["probabilities"]) < TOLERANCE
            assert not any("truncated" in answer for answer in answers.values())


def test_flagged_cases(loaded):
    model, cases = loaded
    for case in flagged(cases, "truncated"):
        with pytest.raises(RequestError, match="truncate=True") as error:
            model.systemone(case["request"])
        assert error.value.kind == "tokens"
        assert token_ids(model, case["request"], truncate=True) == case["token_ids"]
        answers = model.systemone(case["request"], truncate=True)["answers"]
        assert distance(answers, case["probabilities"]) < TOLERANCE
        assert any(answer.get("truncated") for answer in answers.values())

    for case in flagged(cases, "extensions"):
        with pytest.raises(RequestError, match=r"'labels'|'none' is of type int|noul needs some text"):
            model.systemone(case["request"])

    def controls(request):
        segments = model.encode(parse_request(request)).segments
        return [token for segment in segments for token in segment.ids if token in model.tokenizer.control_ids]

    def shaped(text):
        question = {"type": "choice", "instructions": text, "criteria": {text: text, "b": None}}
        return {"state": text, "questions": {text: question}}

    spelled = " ".join(model.tokenizer.convert_ids_to_tokens(sorted(model.tokenizer.control_ids))[-4:])
    assert controls(shaped(spelled[:24])) == controls(shaped("plain"))
    for case in flagged(cases, "control_tokens"):
        questions = {
            key: {"type": "choice", "options": [str(n) for n in range(len(question["criteria"]))]}
            for key, question in case["request"]["questions"].items()
        }
        assert controls(case["request"]) == controls({"state": "plain", "questions": questions})


def test_bert4jev_users_get_their_old_numbers_from_their_old_call():
    model = released.golden("bert4jev")
    for case in ordinary(released.cases("bert4jev")):
        questions = [
            {"type": q["type"], "instructions": q["instructions"]}
            | ({} if q["type"] == "noul" else {"options": list(q["criteria"])})
            for q in case["request"]["questions"].values()
        ]
        answers = model.decide(case["request"]["state"], questions, confidence="top")
        for ours, theirs in zip(answers, case["answers"].values(), strict=True):
            fields = theirs.keys() - {"probabilities"}
            assert {key: ours[key] for key in fields} == pytest.approx({key: theirs[key] for key in fields}, abs=3e-5)
