"""Jev's own SDK and the `jevcompat` suite, always pointed at a server that the test started."""

import asyncio
import io
import json

import pytest
import tiny
from served import running

sdk = pytest.importorskip("typesafe_sdk")

KEY = "secret"
QUESTIONS = {
    "team": sdk.Choice(instructions="Which team?", criteria={"billing": "Charges", "shipping": None}),
    "anger": sdk.Score(instructions="How angry?", criteria=["calm", {"signs": ["threats"]}]),
    "refund": sdk.Noul(instructions="The customer wants money back."),
}
PLAIN = {name: question.model_dump() for name, question in QUESTIONS.items()}


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def server(model):
    with running(model, api_key=KEY) as server:
        yield server


@pytest.fixture(params=["sync", "async"])
def use(request, server):
    """Calls a function with a client of either kind."""

    def use(function, **changes):
        options = {"base_url": server.url, "api_key": KEY, "timeout": 60} | changes
        if request.param == "sync":
            with sdk.TypeSafeClient(**options) as client:
                return function(client)

        async def run():
            async with sdk.AsyncTypeSafeClient(**options) as client:
                return await function(client)

        return asyncio.run(run())

    return use


def ask(**changes):
    return lambda client: client.system_one(**{"state": tiny.STATE, "questions": QUESTIONS} | changes)


def test_all_three_types(use, model):
    response, expected = use(ask()), model.decide(tiny.STATE, PLAIN)
    assert response.answers["team"].probabilities == pytest.approx(expected["team"]["probabilities"])
    assert response.answers["anger"].score == pytest.approx(expected["anger"]["score"])
    assert response.answers["refund"].noul == pytest.approx(expected["refund"]["noul"])
    assert response.request_id.startswith("req_") and response.usage.input_tokens > 0
    assert response.model in [card.name for card in use(lambda client: client.models.list()).models]


def test_a_compressed_body(use, model, monkeypatch):
    from openjev.serving.bodies import DECOMPRESSORS, zstd

    opened = []
    monkeypatch.setitem(DECOMPRESSORS, "zstd", lambda file: opened.append(file) or zstd.open(file))
    state = tiny.STATE * 15
    assert use(ask(state=state)).answers["refund"].noul == pytest.approx(model.decide(state, PLAIN)["refund"]["noul"])
    assert len(opened) == 1


def test_errors(use):
    with pytest.raises(sdk.TypeSafeAuthenticationError, match="key"):
        use(ask(), api_key="wrong")
    with pytest.raises(sdk.TypeSafeBadRequestError, match="unknown model"):
        use(ask(model="other"))
    with pytest.raises(sdk.TypeSafeBadRequestError, match="tokens"):
        use(ask(state="far too long " * 1000))
    with pytest.raises(sdk.TypeSafeUnprocessableEntityError, match="box"):
        use(ask(questions={"where": sdk.Box(instructions="The logo")}))


def test_images(use, model, monkeypatch):
    file, seen, arrange = io.BytesIO(), [], model.layout.arrange
    pytest.importorskip("PIL.Image").effect_noise((64, 64), 50).save(file, "png")
    question = ask(state={"caption": "Café", "photo": sdk.Image(file.getvalue())})
    with pytest.raises(sdk.TypeSafeBadRequestError, match="reads no images"):
        use(question)
    monkeypatch.setattr(model.layout, "reads_images", True)
    monkeypatch.setattr(model.layout, "arrange", lambda request, read: seen.append(request) or arrange(request, read))
    use(question)
    assert (seen[0].images, seen[0].state) == ((file.getvalue(),), {"caption": "Café", "photo": "[image 1]"})


@pytest.mark.parametrize(
    ("settings", "untested"),
    [
        ({"api_key": KEY, "strict": True}, {"auth.ignored-when-off"}),
        ({}, {"auth.bearer", "auth.missing", "auth.invalid"}),
    ],
)
def test_jevcompat(model, tmp_path, settings, untested):
    cli = pytest.importorskip("jevcompat.cli")
    key = ["--key", KEY] if settings else []
    with running(model, **settings) as server:
        assert cli.main(["test", server.url, "--json", str(tmp_path / "report.json"), *key]) == 0
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert {result["id"]: result["status"] for result in results if result["status"] != "pass"} == dict.fromkeys(
        untested, "skip"
    )
