"""Readers of the released checkpoint formats, and the export to Laya's."""

from collections.abc import Callable

from . import bert4jev, clef, laya, openjev_4b
from .laya import export_laya
from .release import Release, Source

# Each format is recognised by its file of settings.
READERS: dict[str, Callable[[Source], Release]] = {
    module.SETTINGS: module.read for module in (laya, bert4jev, clef, openjev_4b)
}

__all__ = ["READERS", "Source", "export_laya"]
