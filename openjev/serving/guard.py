"""What every request passes through: it gets an id, its sender is checked, and a failure becomes a JSON error."""

from __future__ import annotations

import hmac
import ipaddress
import logging
import time
import traceback
import uuid
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import Refusal, error_response
from .metrics import Metrics
from .settings import Settings

PUBLIC_PATHS = ("/", "/health", "/docs", "/openapi.json")

logger = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self.app = app
        self.settings = settings
        self.metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id, start = f"req_{uuid.uuid4().hex}", time.perf_counter()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-typesafe-request-id", request_id.encode())]
                if scope["path"] == "/v1/systemone":
                    self.metrics.requests.labels(message["status"]).inc()
                    if message["status"] == 200:
                        self.metrics.seconds.observe(time.perf_counter() - start)
            await send(message)

        try:
            self._check_sender(scope["path"], Headers(scope=scope))
            await self.app(scope, receive, send_with_id)
        except Refusal as refusal:
            await error_response(refusal)(scope, receive, send_with_id)
        except Exception as error:
            # The error's own message stays out of the log, since it may quote the state.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("%s failed with %s\n%s", request_id, type(error).__name__, frames)
            cause = (
                error if isinstance(error, FloatingPointError) else f"the server failed; see {request_id} in its log"
            )
            await error_response(Refusal(500, str(cause), "api_error"))(scope, receive, send_with_id)

    def _check_sender(self, path: str, headers: Headers) -> None:
        if key := self.settings.api_key:
            scheme, _, sent = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(sent.strip().encode(), key.encode()) and scheme.lower() == "bearer"
            if not matches and path not in PUBLIC_PATHS:
                message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
                raise Refusal(401, message, "authentication_error", {"www-authenticate": "Bearer"})
            return
        # With no key, any web page can post here, or point its own name at this address and read the answers too.
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = _host_name(host)
        if not (self.settings.allow_anyone or is_loopback(name) or name == self.settings.host):
            message = "with no key this server answers only as localhost; set a key, or start it with --allow-anyone"
            raise Refusal(403, message, "permission_error")
        if origin is not None and origin.lower().partition("://")[2] != host:
            raise Refusal(403, "pages of another origin may not call this server", "permission_error")


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
