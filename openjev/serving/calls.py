"""One call of `/v1/systemone`: from its body to work for the model, and from the logits to its response."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ..answers_openjev import CONFIDENCES
from ..packing_openjev import Encoding
from ..questions_openjev import Request, RequestError, parse_json, parse_request
from .bodies import split_parts
from .errors import translate
from .images import number_placeholders, read_images
from .settings import Settings

if TYPE_CHECKING:
    from ..deciding_openjev import Logits
    from ..modeling_openjev import OpenJevModel


@dataclass(frozen=True)
class Extensions:
    """The fields that a request may have beyond Jev's. They mean what the keywords of `model.systemone` do."""

    truncate: bool = False
    details: bool = False
    confidence: str = "jev"

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> Extensions:
        asked = {name: body[name] for name in ("truncate", "details", "confidence") if body.get(name) is not None}
        for name, value in asked.items():
            if name != "confidence" and not isinstance(value, bool):
                raise RequestError(f"{name!r} must be true or false", (name,), "schema")
            if name == "confidence" and value not in list(CONFIDENCES):
                raise RequestError(f"'confidence' must be one of {', '.join(CONFIDENCES)}", (name,), "schema")
        return cls(**asked)


@dataclass(frozen=True)
class Call:
    request: Request
    encoding: Encoding
    extensions: Extensions
    image_tokens: int  # all of its tokens if it has images, or else 0

    def response(self, model: OpenJevModel, logits: Logits) -> dict[str, Any]:
        answers = model.answer(self.request, self.encoding, logits, self.extensions.confidence)
        return model.response(answers, self.encoding, self.extensions.details)


def model_name(model: OpenJevModel) -> str:
    """What the model calls itself in a response."""
    return model.response({}, Encoding([], []))["model"]


def prepare(model: OpenJevModel, settings: Settings, data: bytes, content_type: str) -> Call:
    """Check and tokenise a decompressed body, or raise the `HTTPException` that answers it."""
    text, parts = split_parts(data, content_type)
    body = None
    try:
        body = parse_json(text)
        return _prepare(model, settings, body, parts)
    except RequestError as error:
        raise translate(error, body, settings.strict) from None


def _prepare(model: OpenJevModel, settings: Settings, body: Any, parts: Mapping[str, bytes]) -> Call:
    if not isinstance(body, dict):
        raise RequestError("the body must be an object with 'model', 'state' and 'questions'", kind="schema")
    questions = body.get("questions")
    if isinstance(questions, dict | list) and len(questions) > settings.max_questions:
        found = f"there are {len(questions):,} questions and the limit is {settings.max_questions:,}"
        raise RequestError(f"{found}; ask them in several requests")
    request = parse_request({"state": body.get("state"), "questions": questions}, strict=settings.strict)
    _check_model(model, body.get("model"), settings.strict)

    # A strict server ignores our fields as Jev does. It refuses images, as an answer without them would be wrong.
    extensions = Extensions() if settings.strict else Extensions.of(body)
    if settings.strict and (body.get("images") or body.get("assets")):
        raise RequestError("this server is strict and reads no images; remove them, or start it without --strict")
    images, placeholders = read_images(body, parts)
    shown = replace(number_placeholders(request, placeholders), images=tuple(images))
    encoding = model.encode(shown, extensions.truncate)
    if (count := encoding.token_count) > settings.max_tokens:
        found = f"the model would run {count:,} tokens and the limit is {settings.max_tokens:,}"
        raise RequestError(f"{found}; shorten the state, or ask in several requests", kind="tokens")
    return Call(request, encoding, extensions, count if images else 0)


def _check_model(model: OpenJevModel, name: Any, strict: bool) -> None:
    if name is None and not strict:
        return
    if not isinstance(name, str):
        raise RequestError("'model' must be a string, such as 'jev-latest'", ("model",), "schema")
    if not name.startswith("jev-") and name not in ("openjev", model_name(model), model.name_or_path or None):
        raise RequestError(f"unknown model {name!r:.60}; use 'jev-latest' or {model_name(model)!r}", ("model",))
