"""From any format that `load` reads to one of the two that are written."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..configuration_openjev import OpenJevConfig
from ..loading import load, shipped_model
from ..modeling_openjev import OpenJevModel
from . import READERS, Source, export_laya, laya

SHARD_SIZE = "2GB"  # A shard may be held twice while it is written.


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
    return model


def _refuse_overwrite(source: Path, output: Path, to: str) -> None:
    """An earlier conversion may be replaced. Any other model would lose files of the same names."""
    if output.resolve() == source.resolve():
        raise ValueError(f"{output} is the model to convert; name another folder")
    if output.is_file():
        raise NotADirectoryError(f"{output} is a file; name a folder")
    found = {file for file in (CONFIG_NAME, ADAPTER_CONFIG_NAME, *READERS) if (output / file).exists()}
    if to == "laya":
        found.discard(laya.SETTINGS)
    elif CONFIG_NAME in found and Source(str(output)).json(CONFIG_NAME).get("model_type") == OpenJevConfig.model_type:
        found.remove(CONFIG_NAME)
    if found:
        raise FileExistsError(f"{output} holds a model in another format ({min(found)}); name another folder")
