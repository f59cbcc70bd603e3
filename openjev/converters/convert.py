"""From any format that `load` reads to one of the two that are written."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..data.files import read_json, write_json
from ..loading import load, shipped_model
from ..modeling_openjev import OpenJevModel
from . import READERS, export_laya

SHARD_SIZE = "2GB"  # A shard may be held twice while it is written.
RECEIPT = ".converted.json"  # tells an untouched conversion from a model that was trained or calibrated there since


def convert(
    source: str | None, output: Path, to: str = "openjev", dtype: str | None = None, **hub: Any
) -> OpenJevModel:
    """Write `source` to `output` in the format `to`, "openjev" or "laya". Without a `dtype`, no weight is rounded."""
    folder = Path(os.path.expanduser(source or shipped_model()), hub.get("subfolder") or "")
    _refuse_overwrite(folder, output, to)
    model = load(source, dtype=dtype or "stored", device="cpu", **hub)
    if to == "laya":
        export_laya(model, output, getattr(torch, dtype) if dtype else None)
    else:
        model.save_pretrained(output, max_shard_size=SHARD_SIZE)
    write_json(output / RECEIPT, _receipt(output, to))
    return model


def _refuse_overwrite(source: Path, output: Path, to: str) -> None:
    """An earlier conversion may be replaced, as it can be made again. Any other model would be lost."""
    if output.resolve() == source.resolve():
        raise ValueError(f"{output} is the model to convert; name another folder")
    if output.is_file():
        raise NotADirectoryError(f"{output} is a file; name a folder")
    found, path = _receipt(output, to), output / RECEIPT
    if found["files"] and not (path.exists() and read_json(path) == found):
        raise FileExistsError(
            f"{output} holds a model of its own, or one in another format ({min(found['files'])}); "
            "name another folder, or remove that one"
        )


def _receipt(folder: Path, to: str) -> dict[str, Any]:
    """The format, and the size and time of each file that makes the folder a model."""
    paths = [*(folder / name for name in (CONFIG_NAME, ADAPTER_CONFIG_NAME, *READERS)), *folder.glob("*.safetensors")]
    stats = {path.name: path.stat() for path in paths if path.exists()}
    return {"format": to, "files": {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}}
