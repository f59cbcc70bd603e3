"""From the bytes on the wire to a JSON text and its attachments, never holding more than the limit."""

from __future__ import annotations

import asyncio
import gzip
import io
import sys
import zlib
from typing import Any

from python_multipart import create_form_parser
from starlette.requests import Request

from .errors import Refusal

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

UPLOAD_SECONDS = 60
MAX_PARTS = 64
DECOMPRESSORS: dict[str, Any] = {"gzip": gzip.open, "zstd": zstd.open}


async def read_body(request: Request, limit: int) -> bytes:
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise _too_large(limit)
    except TimeoutError:
        message = f"the body did not arrive within {UPLOAD_SECONDS} seconds; send it again"
        raise Refusal(408, message, headers={"connection": "close"}) from None
    return bytes(body)


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in DECOMPRESSORS:
        message = f"the content encoding {encoding!r:.40} is not read here; use zstd, gzip or none"
        raise Refusal(415, message, headers={"accept-encoding": "zstd, gzip"})
    try:
        with DECOMPRESSORS[encoding](io.BytesIO(body)) as stream:
            body = stream.read(limit + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise Refusal(400, f"the body is not valid {encoding}; check it against the Content-Encoding header") from None
    if len(body) > limit:
        raise _too_large(limit)
    return body


def split_parts(body: bytes, content_type: str) -> tuple[bytes, dict[str, bytes]]:
    """The JSON text, and the other parts by name. The SDK posts a form when a request has images."""
    if not content_type.lower().startswith("multipart/form-data"):
        return body, {}
    parts: dict[str, bytes] = {}

    def keep(name: bytes, content: bytes | None) -> None:
        if (key := name.decode()) in parts or len(parts) == MAX_PARTS:
            raise Refusal(400, f"a form may have up to {MAX_PARTS} parts, each with a name of its own")
        parts[key] = content or b""

    def on_field(field: Any) -> None:
        keep(field.field_name, field.value)

    def on_file(file: Any) -> None:
        keep(file.field_name, file.file_object.getvalue())

    headers = {"Content-Type": content_type.encode("latin-1")}
    try:
        parser = create_form_parser(headers, on_field, on_file, {"MAX_MEMORY_FILE_SIZE": len(body)})
        parser.write(body)
        parser.finalize()
    except ValueError:
        raise Refusal(400, "the body is not valid multipart/form-data; check its boundary") from None
    if "request" not in parts:
        raise Refusal(400, "the form has no part named 'request'; put the JSON there")
    return parts.pop("request"), parts


def _too_large(limit: int) -> Refusal:
    return Refusal(413, f"the body is over the limit of {limit:,} bytes, which also holds once decompressed; send less")
