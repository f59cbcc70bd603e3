"""A server that speaks Jev's wire format, and lets concurrent requests share passes. It needs the `serve` extra."""

try:
    from .server import Server, bind, serve
except ModuleNotFoundError as error:
    remedy = "install the 'serve' extra, with pip install \".[serve]\" in OpenJev's folder"
    raise ModuleNotFoundError(f"the server needs {error.name}; {remedy}", name=error.name) from error
from .settings import Settings

__all__ = ["Server", "Settings", "bind", "serve"]
