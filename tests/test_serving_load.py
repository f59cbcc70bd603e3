"""How requests share the model. The model is held or hooked, so that no test depends on timing."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from served import BODY, connect, held, metric, post, running, same, wait_until

from openjev.questions_openjev import parse_request
from openjev.serving.metrics import Metrics
from openjev.serving.scheduler import Scheduler

SMALL = {"state": "Hello.", "questions": {"q": {"type": "noul", "instructions": "Is it urgent?"}}}
MANY = {
    "state": tiny.STATE,
    "questions": {f"q{index}": {"type": "noul", "instructions": f"Is it number {index}?"} for index in range(60)},
}
WIDE = {"state": tiny.STATE, "questions": {"q": {"type": "choice", "criteria": list(map(str, range(120)))}}}


@pytest.fixture
def model():
    return tiny.model()


def numbered(count):
    return [BODY | {"state": f"Order {index * 7919} is late."} for index in range(count)]


def submit(scheduler, request):
    return scheduler.submit(scheduler.model.encode(parse_request(request)))


def drain(scheduler):
    scheduler.close()
    scheduler.run()


def right(model, request, result):
    expected = model.predict([model.encode(parse_request(request))], 10**6)[0]
    return result.result(0) == [pytest.approx(row, abs=1e-4) for row in expected]


def tokens_in(batch):
    return max(sum(len(segment.ids) for segment in segments) for segments in batch.passes)


def test_waiting_requests_share_a_pass(model):
    requests = numbered(8)
    with running(model, token_budget=10_000) as server, ThreadPoolExecutor(8) as pool:
        with held(model) as entered:
            replies = [pool.submit(post, server, requests[0])]
            entered.wait(60)  # The first one did not wait for company.
            replies += [pool.submit(post, server, request) for request in requests[1:]]
            wait_until(lambda: len(server.scheduler._waiting) == 7)
        answers = [reply.result().json["answers"] for reply in replies]
    assert (metric(server, "pass_requests_count"), metric(server, "pass_requests_sum")) == (2, 8)
    assert all(map(same, answers, model.decide_batch(requests)))
    assert not same(answers[0], answers[1])


@pytest.mark.parametrize("family", ["branch", "entailment"])
@pytest.mark.parametrize("huge", [MANY, WIDE], ids=["many", "wide"])
def test_a_huge_request_lets_others_by(family, huge):
    model = tiny.model("bert", family)
    scheduler, passes, finished = Scheduler(model, Metrics(), 128), [], {}
    results = {"huge": submit(scheduler, huge), "small": submit(scheduler, SMALL)}
    for name, result in results.items():
        result.add_done_callback(lambda _, name=name: finished.update({name: len(passes)}))
    with model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(None)):
        drain(scheduler)
    assert finished["small"] <= 2 and finished["huge"] > 5
    assert right(model, huge, results["huge"]) and right(model, SMALL, results["small"])


@pytest.mark.parametrize("huge", [MANY, WIDE], ids=["many", "wide"])
def test_a_cancelled_request_stops_at_its_next_pass(model, huge):
    scheduler, passes = Scheduler(model, Metrics(), 128), []
    result = submit(scheduler, huge)
    with model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(result.cancel())):
        drain(scheduler)
    assert passes == [True]


def test_a_request_that_breaks_the_model_fails_alone(model):
    scheduler = Scheduler(model, Metrics(), 10_000)
    requests = [SMALL, SMALL, BODY, SMALL, SMALL]
    results = [submit(scheduler, request) for request in requests]

    def break_on_scores(_, arguments):
        if any(reading.type == "score" for reading in arguments[0].readings):
            raise IndexError

    with model.register_forward_pre_hook(break_on_scores):
        drain(scheduler)
    assert isinstance(results.pop(2).exception(0), IndexError)
    assert all(right(model, SMALL, result) for result in results)


def test_a_pass_that_runs_out_of_memory_is_retried_smaller(model):
    scheduler = Scheduler(model, Metrics(), 10_000)
    requests = [*numbered(4), MANY, WIDE]
    results = [submit(scheduler, request) for request in requests]
    hopeless = submit(scheduler, SMALL | {"state": "xyz " * 150})

    def small_memory(_, arguments):
        if tokens_in(arguments[0]) > 300:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    with model.register_forward_pre_hook(small_memory):
        drain(scheduler)
    assert all(right(model, *pair) for pair in zip(requests, results, strict=True))
    assert hopeless.exception(0).status_code == 400
    assert scheduler.budget < 10_000


def test_a_full_queue_answers_429(model):
    with running(model, max_queue=2) as server, ThreadPoolExecutor(2) as pool:
        with held(model):
            accepted = [pool.submit(post, server) for _ in range(2)]
            wait_until(lambda: metric(server, "queued_requests") == 2)
            refused = post(server)
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        assert [reply.result().status for reply in accepted] == [200, 200]
        assert post(server).status == 200


def test_waiting_images_are_bounded_apart_from_text(model, monkeypatch):
    monkeypatch.setattr(model.layout, "reads_images", True)
    monkeypatch.setattr("openjev.serving.endpoint.QUEUED_IMAGE_TOKENS", 10)
    pictured = BODY | {"images": ["AAAA"]}
    with running(model) as server, ThreadPoolExecutor(2) as pool:
        with held(model) as entered:
            accepted = [pool.submit(post, server, pictured)]
            entered.wait(60)
            assert post(server, pictured).status == 429
            accepted.append(pool.submit(post, server))
            wait_until(lambda: server.scheduler._waiting)
        assert [reply.result().status for reply in accepted] == [200, 200]
        assert post(server, pictured).status == 200


def test_work_for_a_client_that_has_gone_is_dropped(model):
    with running(model) as server, ThreadPoolExecutor(1) as pool:
        with held(model) as entered:
            first = pool.submit(post, server)
            entered.wait(60)
            connection = connect(server.url)
            connection.request("POST", "/v1/systemone", json.dumps(MANY))
            wait_until(lambda: server.scheduler._waiting)
            connection.close()
            wait_until(lambda: server.scheduler._waiting[0].result.cancelled())
        tokens = first.result().json["usage"]["input_tokens"]
    assert metric(server, "tokens_total") == tokens
    assert (metric(server, "requests_total", status="499"), metric(server, "queued_requests")) == (1, 0)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_sigterm_finishes_what_was_accepted(model, tmp_path):
    model.save_pretrained(tmp_path)
    command = [sys.executable, "-m", "openjev", "serve", "--model", tmp_path, "--port", "0", "--token-budget", "32"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"OPENJEV_API_KEY": ""}
    ) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[2].rstrip(",")
            connections = [connect(url) for _ in range(9)]
            for connection in connections[:8]:
                connection.request("POST", "/v1/systemone", json.dumps(MANY))
            connections[8].request("GET", "/health")  # Its answer shows that the earlier ones have been read.
            connections[8].getresponse().read()
            process.send_signal(signal.SIGTERM)
            answers = [json.load(connection.getresponse())["answers"] for connection in connections[:8]]
            assert process.wait(60) == 0
        finally:
            process.kill()
    expected = model.decide(**MANY)
    assert all(same(answer, expected) for answer in answers)
