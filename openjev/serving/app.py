"""The routes."""

from __future__ import annotations

import base64
import datetime
import hashlib
import re
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from .. import __version__
from .calls import model_name
from .endpoint import Endpoint
from .errors import Refusal, error_response
from .guard import Guard
from .scheduler import Scheduler
from .schema import RESPONSES, ModelCard, ModelList, describe_request
from .settings import Settings


def create_app(scheduler: Scheduler, settings: Settings) -> FastAPI:
    app = FastAPI(
        title="OpenJev", summary="Typed decisions, in Jev's wire format.", version=__version__, redoc_url=None
    )
    app.add_middleware(Guard, settings=settings, metrics=scheduler.metrics)
    endpoint = Endpoint(scheduler, settings)
    name, today = model_name(scheduler.model), datetime.date.today().isoformat()
    page = files(__package__).joinpath("playground.html").read_text(encoding="utf-8")
    page_headers = {"content-security-policy": _content_policy(page)}

    @app.post("/v1/systemone", responses=RESPONSES)
    async def systemone(request: Request) -> Response:
        """Answer questions about a state. The body may be compressed with zstd or gzip."""
        return await endpoint.respond(request)

    @app.get("/v1/models")
    async def models() -> ModelList:
        """The model that answers, under its own name and Jev's. The date is the day that this server started."""
        descriptions = {name: "The model that this server runs.", "jev-latest": f"Another name for {name}."}
        cards = [ModelCard(name=key, description=text, release_date=today) for key, text in descriptions.items()]
        return ModelList(models=cards)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the model is ready. It needs no key."""
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Counts and timings, in Prometheus's text format."""
        return Response(generate_latest(scheduler.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return HTMLResponse(page, headers=page_headers)

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Any) -> Response:
        if error.status_code in (404, 405):
            message = "no such route; ask questions with POST /v1/systemone, and give the SDK a base URL without /v1"
            error = Refusal(error.status_code, message, "not_found_error", error.headers)
        return error_response(error)

    describe_request(app.openapi(), settings.strict, needs_key=bool(settings.api_key))
    return app


def _content_policy(page: str) -> str:
    """Lets the page run its own script and call this server, and nothing else."""
    (script,) = re.findall(r"<script>(.*?)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; "
        "connect-src 'self'; frame-ancestors 'none'"
    )
