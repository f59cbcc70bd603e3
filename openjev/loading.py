"""`openjev.load`: any decision model, recognised from its files, on the best device and precision."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from .configuration_openjev import OpenJevConfig
from .heads_openjev import entailment_label
from .modeling_openjev import OpenJevModel
from .precision_openjev import best_device, best_dtype

AutoConfig.register(OpenJevConfig.model_type, OpenJevConfig, exist_ok=True)
AutoModel.register(OpenJevConfig, OpenJevModel, exist_ok=True)


def shipped_model() -> Path:
    """The folder of the model in the box: inside the package once installed, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / "hub_repo" if (package / "hub_repo").is_dir() else package.parent / "hub_repo"


def load(
    name_or_folder: str | os.PathLike[str] | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    **hub: Any,
) -> OpenJevModel:
    """Load a decision model; by default, the shipped one. No code from its repository is run."""
    source = shipped_model() if name_or_folder is None else name_or_folder
    device = torch.device(device) if device else best_device()
    config = AutoConfig.from_pretrained(source, trust_remote_code=False, **hub)
    if isinstance(config, OpenJevConfig):
        return OpenJevModel.from_pretrained(source, dtype=dtype or best_dtype(config, device), device_map=device, **hub)
    if entailment_label(config) is None:
        raise ValueError(f"{source} is no decision model; to train one on it, use OpenJevModel.from_backbone")
    model = OpenJevModel.from_backbone(source, "entailment", **hub)
    return model.to(device, dtype or best_dtype(model.config, device))
