"""Jev's error statuses and bodies."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..questions_openjev import Path, RequestError


class Refusal(HTTPException):
    """An error that is not about the request's schema."""

    detail: Any

    def __init__(
        self, status: int, message: str, error_type: str = "api_usage_error", headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(status, headers=headers)
        self.detail = {"error_type": error_type, "message": message}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Escaped to ASCII, since an error may quote an id that is not valid Unicode.
    return Response(json.dumps(content, separators=(",", ":"), allow_nan=False), status, headers, "application/json")


def error_response(error: HTTPException) -> Response:
    return json_response({"detail": error.detail}, error.status_code, error.headers)


def translate(error: RequestError, body: Any, strict: bool) -> HTTPException:
    """The refusal that Jev gives for a fault in `body`."""
    if error.kind == "tokens":
        remedy = "" if strict else ' or send "truncate": true'
        return Refusal(400, str(error).replace(" or pass truncate=True", remedy), "max_tokens_exceeded")
    in_question = error.path[:1] == ("questions",)
    # The hosted service has been seen to give 400 for too many or no options. The conformance suite asks for 422.
    if error.kind == "schema" or (in_question and len(error.path) > 2):
        entry = {"loc": _location(error.path, body), "msg": str(error), "type": _fault(error.path, body)}
        return HTTPException(422, [entry])  # type: ignore[arg-type]
    return HTTPException(400, str(error)) if in_question else Refusal(400, str(error))


def _location(path: Path, body: Any) -> list[str | int]:
    """Within a question, Jev puts the question's type after its id."""
    if path[:1] != ("questions",) or len(path) < 3 or path[2] == "type":
        return ["body", *path]
    kind = _find(body, (*path[:2], "type"))
    return ["body", *path[:2], *([kind] if isinstance(kind, str) else []), *path[2:]]


def _fault(path: Path, body: Any) -> str:
    if not path:
        return "json_invalid" if body is None else "dict_type"
    return "missing" if _find(body, path) is None else "value_error"


def _find(value: Any, path: Path) -> Any:
    try:
        for step in path:
            value = value[int(step) if isinstance(value, list) else step]
    except (LookupError, TypeError, ValueError):
        return None
    return value
