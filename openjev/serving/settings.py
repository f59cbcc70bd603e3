"""What the operator of a server may choose."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

KEY_VARIABLE = "OPENJEV_API_KEY"
TEXT_BODY_BYTES, IMAGE_BODY_BYTES = 4 * 2**20, 32 * 2**20


@dataclass(frozen=True)
class Settings:
    """
    Args:
        host: The address to listen on. Any but a loopback one needs `api_key` or `allow_anyone`.
        port: The port to listen on, or 0 for a free one.
        api_key: The bearer key that clients must send. By default, the variable OPENJEV_API_KEY.
        allow_anyone: Answer without a key on any address, and under any host name.
        strict: Take only Jev's own request, with no extensions and no short forms.
        max_body_bytes: The largest body, as sent and decompressed. By default 4 MiB, or 32 if the model reads images.
        max_questions: The most questions in a request.
        max_tokens: The most tokens that the model may run for one request, each repeat of the state included.
        max_queue: The most requests that may be waiting or running.
        token_budget: About how many tokens one pass holds. By default, as in `decide_batch`.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default_factory=lambda: os.environ.get(KEY_VARIABLE, "").strip() or None, repr=False)
    allow_anyone: bool = False
    strict: bool = False
    max_body_bytes: int | None = None
    max_questions: int = 512
    max_tokens: int = 262_144
    max_queue: int = 256
    token_budget: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ValueError(f"the port must be from 0 to 65535, not {self.port}")
        if self.api_key and not all("!" <= character <= "~" for character in self.api_key):
            raise ValueError(
                f"the key in {KEY_VARIABLE} must be printable ASCII without spaces, or no client can send it"
            )
        for name in ("max_body_bytes", "max_questions", "max_tokens", "max_queue", "token_budget"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")

    def body_limit(self, reads_images: bool) -> int:
        return self.max_body_bytes or (IMAGE_BODY_BYTES if reads_images else TEXT_BODY_BYTES)
