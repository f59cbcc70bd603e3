"""Real servers on loopback, and a plain client for them."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import tiny

serving = pytest.importorskip("openjev.serving", exc_type=ModuleNotFoundError)

BODY = {"model": "jev-latest", **tiny.REQUEST}


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def running(model, **settings):
    return serving.Server(model, serving.Settings(**{"port": 0, "api_key": None} | settings))


def connect(url):
    return http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)


def call(url, path, body=None, headers=None):
    connection = connect(url)
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    response = connection.getresponse()
    reply = Reply(response.status, response.headers, response.read().decode())
    connection.close()
    return reply


def post(server, body=BODY, headers=None):
    return call(server.url, "/v1/systemone", json.dumps(body) if isinstance(body, dict) else body, headers)


def metric(server, name, **labels):
    return server.scheduler.metrics.registry.get_sample_value(f"openjev_{name}", labels)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.005)


@contextmanager
def held(model):
    """Stop the model in its first pass until the block ends. Yields an event that is set once it is there."""
    entered, release = threading.Event(), threading.Event()

    def hold(*_):
        entered.set()
        release.wait(60)

    with model.register_forward_pre_hook(hold):
        try:
            yield entered
        finally:
            release.set()


def same(answers, expected):
    close = tiny.probabilities(answers) == pytest.approx(tiny.probabilities(expected), abs=1e-4)
    return list(answers) == list(expected) and close
