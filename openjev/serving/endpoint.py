"""`POST /v1/systemone`: admits a request, sees it through the scheduler, and lets go of it if its client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from .bodies import decompress, read_body
from .calls import prepare
from .errors import Refusal, json_response
from .scheduler import Scheduler
from .settings import Settings

T = TypeVar("T")

# Up to this size a body is quicker to handle on the event loop than to hand to a thread.
SMALL_BODY_BYTES = 16_384
# Decoded images take about 24 KiB a token, so a queue of them is also bounded in tokens.
QUEUED_IMAGE_TOKENS = 65_536
CLIENT_GONE = 499  # nginx's status, which only the metrics ever see


class Endpoint:
    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self.scheduler = scheduler
        self.model = scheduler.model
        self.settings = settings
        self.body_limit = settings.body_limit(self.model.layout.reads_images)
        self.queued = self.image_tokens = 0
        self._threads = ThreadPoolExecutor(2, "openjev-large")
        scheduler.metrics.queued.set_function(lambda: self.queued)

    async def respond(self, request: Request) -> Response:
        self._check_room()
        try:
            data = await read_body(request, self.body_limit)
        except ClientDisconnect:
            return Response(status_code=CLIENT_GONE)
        self._check_room()  # A place is taken only now, or slow uploads could hold them all.
        self.queued += 1
        work = asyncio.create_task(self._answer(data, request.headers))
        gone = asyncio.ensure_future(request.receive())  # After the body, the only message left is a disconnect.
        try:
            await asyncio.wait((work, gone), return_when=asyncio.FIRST_COMPLETED)
            return work.result() if work.done() else Response(status_code=CLIENT_GONE)
        finally:
            self.queued -= 1
            work.cancel()
            gone.cancel()
            del work  # A refusal's traceback leads back here, and the cycle would keep the body in memory.

    def _check_room(self) -> None:
        if self.queued >= self.settings.max_queue:
            raise _full(f"{self.queued} requests")

    async def _answer(self, data: bytes, headers: Headers) -> Response:
        encoding, content_type = headers.get("content-encoding", ""), headers.get("content-type", "")
        data = await self._do(len(data) > SMALL_BODY_BYTES, decompress, data, encoding, self.body_limit)
        large = len(data) > SMALL_BODY_BYTES
        slow = large or self.model.layout.reads_images  # A small file can hold a vast picture.
        call = await self._do(slow, prepare, self.model, self.settings, data, content_type)
        if call.image_tokens and self.image_tokens >= QUEUED_IMAGE_TOKENS:
            raise _full("images")
        self.image_tokens += call.image_tokens
        try:
            logits = await asyncio.wrap_future(self.scheduler.submit(call.encoding))
        finally:
            self.image_tokens -= call.image_tokens
        return await self._do(large, lambda: json_response(call.response(self.model, logits)))

    async def _do(self, slow: bool, function: Callable[..., T], *arguments: Any) -> T:
        if slow:
            return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)
        return function(*arguments)


def _full(content: str) -> Refusal:
    return Refusal(
        429, f"the queue is full, with {content}; try again shortly", "rate_limit_error", {"retry-after": "1"}
    )
