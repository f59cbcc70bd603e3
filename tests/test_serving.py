"""The wire format, the limits and the guards, against a real server."""

import base64
import gzip
import json
import random
import socket
import sys

import pytest
import tiny
from served import BODY, call, connect, metric, post, running, same, serving

from openjev.cli import main
from openjev.serving import bodies, schema

NOUL = {"type": "noul", "instructions": "Is it urgent?"}
LONG = "far too long " * 1000
LIMIT = 100_000


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def server(model):
    with running(model, max_body_bytes=LIMIT, max_questions=20, max_tokens=20_000) as server:
        yield server


@pytest.fixture(scope="module")
def strict(model):
    with running(model, strict=True) as server:
        yield server


def asking(**questions):
    return BODY | {"questions": questions}


def test_response_has_jevs_fields_and_the_librarys_numbers(server, model):
    reply = post(server, BODY | {"unknown": 1}, {"authorization": "Bearer ignored"})
    assert reply.json == model.systemone(BODY)
    assert schema.JevResponse(**reply.json).model_dump() == reply.json
    assert reply.headers["content-type"] == "application/json"
    assert reply.headers["x-typesafe-request-id"] != post(server).headers["x-typesafe-request-id"]


def test_255_probabilities_sum_to_one(server):
    wide = {"type": "choice", "criteria": {f"n{index}": None for index in range(255)}}
    answer = post(server, asking(q=wide)).json["answers"]["q"]
    assert sum(answer["probabilities"].values()) == pytest.approx(1, abs=1e-9)
    assert answer["probabilities"][answer["choice"]] == max(answer["probabilities"].values())


@pytest.mark.parametrize(
    ("body", "location", "kind"),
    [
        (b'{"state": ', [], "json_invalid"),
        (b"\xff\xfe\xfd", [], "json_invalid"),
        (b"[]", [], "dict_type"),
        ({"questions": {"q": NOUL}}, ["state"], "missing"),
        (BODY | {"state": [float("nan")]}, ["state"], "value_error"),
        (BODY | {"model": 1}, ["model"], "value_error"),
        (BODY | {"truncate": "yes"}, ["truncate"], "value_error"),
        (BODY | {"confidence": []}, ["confidence"], "value_error"),
        (BODY | {"images": ["/home/me/photo.png"]}, ["images", 0], "value_error"),
        (asking(), ["questions"], "value_error"),
        (asking(q={"type": "box"}), ["questions", "q", "type"], "value_error"),
        (asking(q={"type": "score"}), ["questions", "q", "score", "criteria"], "missing"),
        (asking(q={"type": "score", "criteria": ["a"] * 11}), ["questions", "q", "score", "criteria"], "value_error"),
    ],
)
def test_schema_errors(server, body, location, kind):
    reply = post(server, body)
    (entry,) = reply.json["detail"]
    assert (reply.status, entry["loc"], entry["type"]) == (422, ["body", *location], kind)
    assert entry["msg"] and reply.headers["x-typesafe-request-id"]


@pytest.mark.parametrize(
    ("body", "error_type", "words"),
    [
        (BODY | {"model": "other"}, "api_usage_error", "unknown model"),
        (b'{"state": "a", "state": "b"}', "api_usage_error", "duplicate"),
        (b"[" * 50_000, "api_usage_error", "nested"),
        (BODY | {"state": json.loads("[" * 70 + "]" * 70)}, "api_usage_error", "nested"),
        (BODY | {"images": ["AAAA"]}, "api_usage_error", "reads no images"),
        (asking(**{f"q{index}": NOUL for index in range(21)}), "api_usage_error", "limit is 20"),
        (BODY | {"state": LONG}, "max_tokens_exceeded", '"truncate": true'),
        (
            asking(q={"type": "choice", "criteria": dict.fromkeys(map(str, range(255)), "xyz " * 30)}),
            "max_tokens_exceeded",
            "limit is 20,000",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_refusals(server, body, error_type, words):
    reply = post(server, body)
    assert (reply.status, reply.json["detail"]["error_type"]) == (400, error_type)
    assert words in reply.json["detail"]["message"]


@pytest.mark.parametrize("questions", [{"": NOUL}, {"\ud800": NOUL}, {"q": {"type": "noul"}}])
def test_faults_of_a_whole_question_are_a_plain_message(server, questions):
    reply = post(server, BODY | {"questions": questions})
    assert reply.status == 400 and reply.json["detail"].startswith("question")


def test_no_mutation_of_a_request_gives_a_5xx(server):
    rng = random.Random(0)
    values = [None, True, 1, 1e308, "", "\ud800", "choice", [], [[]], ["a", "a"], {}, {"type": "image"}, {"a": {}}]

    def mutate(value):
        if not value or not isinstance(value, dict | list) or rng.random() < 0.2:
            return rng.choice(values)
        copy = value.copy()
        key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
        copy[key] = mutate(value[key])
        return copy

    full = BODY | {"images": [], "assets": {}, "details": True, "truncate": True, "confidence": "top"}
    bodies = [mutate(full) if index % 2 else BODY | {"questions": mutate(tiny.QUESTIONS)} for index in range(300)]
    assert {post(server, json.dumps(body)).status for body in bodies} == {200, 400, 422}


def test_extensions_come_when_asked_for(server, model):
    asked = {"truncate": True, "details": True, "confidence": "top"}
    reply = post(server, BODY | {"state": LONG} | asked).json
    assert reply == model.systemone(BODY | {"state": LONG}, **asked)
    assert reply["answers"]["team"]["truncated"] > 0


def test_strict_ignores_extensions(strict, model):
    assert post(strict, BODY | {"details": True, "confidence": "top"}).json == model.systemone(BODY)
    refusal = post(strict, BODY | {"state": LONG, "truncate": True})
    assert refusal.status == 400 and "truncate" not in refusal.text
    assert "strict" in post(strict, BODY | {"images": ["AAAA"]}).json["detail"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        tiny.REQUEST,
        BODY | {"questions": [NOUL]},
        asking(q={"type": "choice", "criteria": ["a", "b"]}),
        asking(q={"type": "score", "options": ["a", "b"]}),
    ],
)
def test_only_strict_refuses_short_forms(server, strict, body):
    assert (post(server, body).status, post(strict, body).status) == (200, 422)


@pytest.mark.parametrize(("name", "compress"), [("gzip", gzip.compress), ("zstd", bodies.zstd.compress)])
def test_compressed_bodies(server, name, compress):
    data, headers = json.dumps(BODY).encode(), {"content-encoding": name}
    assert post(server, compress(data[:50]) + compress(data[50:]), headers).json == post(server).json
    assert post(server, compress(data.ljust(LIMIT)), headers).status == 200
    assert post(server, compress(data.ljust(LIMIT + 1)), headers).status == 413
    assert post(server, compress(data)[:-9], headers).status == 400
    assert post(server, data, headers).status == 400
    assert post(server, data, {"content-encoding": "br"}).status == 415


def test_a_large_body_is_refused_unread(server):
    connection = connect(server.url)
    connection.request("POST", "/v1/systemone", headers={"content-length": str(10**12)})
    assert connection.getresponse().status == 413
    connection.close()
    assert post(server, iter([b" " * LIMIT, b"{}"])).status == 413


def test_a_stalled_upload_times_out(server, monkeypatch):
    monkeypatch.setattr(bodies, "UPLOAD_SECONDS", 0.05)
    assert post(server, b"{", {"content-length": "10"}).status == 408


@pytest.mark.parametrize("content_type", ["multipart/form-data", "multipart/form-data; boundary=b"])
@pytest.mark.parametrize(
    "body", [b"{}", b"--b\r\n\r\nx\r\n--b--", b"--b\r\nContent-Disposition: form-data\r\n\r\nx\r\n--b--"]
)
def test_a_broken_form_is_refused(server, content_type, body):
    assert post(server, body, {"content-type": content_type}).status == 400


def test_images_reach_the_layout_as_bytes(monkeypatch):
    model, seen = tiny.model(), []
    arrange = model.layout.arrange
    monkeypatch.setattr(model.layout, "reads_images", True)
    monkeypatch.setattr(model.layout, "arrange", lambda request, read: seen.append(request) or arrange(request, read))
    first, second = (base64.b64encode(data).decode() for data in (b"first", b"second"))
    body = {
        "state": {"photos": ["See PIC."]},
        "questions": {"q": {"type": "score", "criteria": ["unlike PIC", "like PIC"]}},
        "assets": {"PIC": {"type": "image", "format": "png", "data_base64": first}},
        "images": [f"data:image/png;base64,{second}"],
    }
    with running(model) as server:
        assert post(server, body).json["answers"]["q"]["legend"] == {"0": "unlike PIC", "1": "like PIC"}
        assert post(server, BODY | {"images": [first] * 17}).status == 400
    assert (seen[0].images, seen[0].state) == ((b"first", b"second"), {"photos": ["See [image 1]."]})
    assert seen[0].questions[0].options[1].name == "like [image 1]"


def test_other_routes(server):
    before = metric(server, "requests_total", status="200") or 0
    name = post(server).json["model"]
    assert f'openjev_requests_total{{status="200"}} {before + 1:.1f}' in call(server.url, "/metrics").text
    assert [card["name"] for card in call(server.url, "/v1/models").json["models"]] == [name, "jev-latest"]
    assert post(server, BODY | {"model": name}).status == 200
    assert call(server.url, "/health").json == {"status": "ok"}
    assert "openapi.json" in call(server.url, "/docs").text
    assert "without /v1" in call(server.url, "/v1/v1/systemone", "{}").json["detail"]["message"]


def test_openapi_document_describes_a_request_that_works(server):
    reply = call(server.url, "/openapi.json")
    described = reply.json["paths"]["/v1/systemone"]["post"]["requestBody"]["content"]["application/json"]
    assert post(server, described["example"]).status == 200
    assert described["schema"]["required"] == ["model", "state", "questions"]
    referenced = {part.split('"')[0] for part in reply.text.split("#/components/schemas/")[1:]}
    assert "ScoreQuestion" in referenced and referenced <= set(reply.json["components"]["schemas"])


def test_a_key_guards_all_but_the_public_pages(model):
    with running(model, api_key="secret") as server:
        for sent in ("", "Bearer", "Bearer secre", "Bearer secrets", "Basic secret", "Bearer s\xe9cret"):
            reply = post(server, headers={"authorization": sent})
            assert (reply.status, reply.json["detail"]["error_type"]) == (401, "authentication_error")
        assert post(server, headers={"authorization": "Bearer secret", "host": "models.example"}).status == 200
        paths = ("/v1/models", "/metrics", "/health", "/")
        assert [call(server.url, path).status for path in paths] == [401, 401, 200, 200]


def test_web_pages_cannot_use_a_server_without_a_key(server, model):
    for headers in ({"origin": "https://page.example"}, {"origin": "null"}, {"host": "page.example"}, {"host": "["}):
        assert post(server, headers=headers).status == 403
    for headers in ({"origin": server.url}, {"host": "localhost:1"}, {"host": "[::1]:1"}):
        assert post(server, headers=headers).status == 200
    with running(model, allow_anyone=True) as anyone:
        assert post(anyone, headers={"host": "models.example"}).status == 200
        assert post(anyone, headers={"origin": "https://page.example"}).status == 403


def test_states_are_not_logged(model, caplog, capfd):
    def fail(*_):
        raise KeyError(tiny.STATE)

    with running(model) as server:
        with model.register_forward_pre_hook(fail):
            reply = post(server)
        assert same(post(server).json["answers"], model.decide(**tiny.REQUEST))
    assert reply.status == 500 and reply.headers["x-typesafe-request-id"] in caplog.text
    assert "KeyError" in caplog.text and tiny.STATE not in caplog.text + "".join(capfd.readouterr())


def test_command_refuses_an_open_address_or_a_taken_port(monkeypatch, capsys):
    monkeypatch.setenv("OPENJEV_API_KEY", " ")
    for host in ("0.0.0.0", ""):
        assert main(["serve", "--host", host]) == 1
        assert "OPENJEV_API_KEY" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1])]) == 1
    assert "--port" in capsys.readouterr().err
    assert main(["serve", "--max-queue", "0"]) == 1
    assert "at least 1" in capsys.readouterr().err


def test_the_key_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("OPENJEV_API_KEY", "secret\n")
    assert serving.Settings().api_key == "secret" and "secret" not in repr(serving.Settings())


def test_command_names_the_missing_extra(monkeypatch, capsys):
    for name in ("openjev.serving", "openjev.serving.server"):
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve"]) == 1
    assert 'pip install ".[serve]"' in capsys.readouterr().err
