"""The socket and the two threads: one speaks HTTP, and the caller's runs the model."""

from __future__ import annotations

import signal
import socket
import sys
import threading
from typing import TYPE_CHECKING, Any

import uvicorn

from .app import create_app
from .guard import is_loopback
from .metrics import Metrics
from .scheduler import Scheduler
from .settings import KEY_VARIABLE, Settings

if TYPE_CHECKING:
    from ..modeling_openjev import OpenJevModel

KEEP_ALIVE_SECONDS = 75  # Longer than clients keep a connection, so that none is closed just as it is reused.


def bind(settings: Settings) -> socket.socket:
    """Claim the address, or say why it is unsafe or taken. Nothing can connect yet."""
    try:
        addresses = socket.getaddrinfo(
            settings.host or None, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
    except socket.gaierror as error:
        raise OSError(f"cannot find the host {settings.host!r} ({error.strerror}); give an address") from None
    family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0])  # IPv4, if there is a choice
    if not (is_loopback(str(address[0])) or settings.api_key or settings.allow_anyone):
        raise ValueError(
            f"other machines can reach {address[0]}; set {KEY_VARIABLE} to a secret key, or pass --allow-anyone"
        )
    listener = socket.socket(family, kind, protocol)  # Told the protocol, asyncio turns Nagle's delay off.
    if sys.platform != "win32":  # There it would let two servers share a port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        place = f"{settings.host}:{settings.port}"
        raise OSError(f"cannot listen on {place} ({error.strerror}); choose another --host or --port") from None
    return listener


class Server:
    """A model behind a socket. `run` serves until `stop`; as a context manager, it serves in the background."""

    def __init__(
        self, model: OpenJevModel, settings: Settings | None = None, listener: socket.socket | None = None
    ) -> None:
        settings = settings or Settings()
        self.scheduler = Scheduler(model, Metrics(), settings.token_budget)
        config = uvicorn.Config(
            create_app(self.scheduler, settings),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        self._http = uvicorn.Server(config)
        self._background = threading.Thread(target=self.run, name="openjev-model", daemon=True)
        self._listener = listener or bind(settings)
        self._listener.listen(config.backlog)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self) -> None:
        # The model stays on the thread that loaded it, as on another OpenMP would start a second team of threads.
        threading.Thread(target=self._speak_http, name="openjev-http", daemon=True).start()
        self.scheduler.run()

    def stop(self) -> None:
        """Take no more requests. `run` returns when those already accepted have their answers."""
        self._http.should_exit = True

    def _speak_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._listener.close()
            self.scheduler.close()

    def __enter__(self) -> Server:
        self._background.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        self._background.join()


def serve(model: OpenJevModel, settings: Settings | None = None, listener: socket.socket | None = None) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish what was accepted. A second signal ends the process at once."""
    model.decide("Ready.", [{"type": "noul", "instructions": "Ready?"}], truncate=True)  # A first pass is slow.
    server = Server(model, settings, listener)

    def restore_signals() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def stop(*_: Any) -> None:
        restore_signals()
        server.stop()

    handlers = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    print(f"Serving on {server.url}, with a playground at that address. Ctrl-C stops.", file=sys.stderr, flush=True)
    try:
        server.run()
    finally:
        restore_signals()
