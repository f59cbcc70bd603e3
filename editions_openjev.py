"""The shipped model's folder keeps its earlier weights, since an adapter names its base by the path alone.

Edition `N` is the revision "edition-N". The latest is the folder's own, and the config and weights of each other one
lie in `earlier/edition-N`. Adapters record the edition as their base's revision.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from .checkpoints_openjev import weight_names

EARLIER = "earlier"
# Adapters over these two record no edition.
UNTRAINED, FIRST_TRAINED = "edition-0", "edition-1"


def editions(folder: str | os.PathLike[str]) -> dict[str, str]:
    """The subfolder of each edition, oldest first. Most folders have none."""
    names = [f"edition-{number}" for number in range(len(list(Path(folder, EARLIER).glob("edition-*"))) + 1)]
    return {**{name: f"{EARLIER}/{name}" for name in names}, names[-1]: ""} if len(names) > 1 else {}


def choose_edition(folder: str | os.PathLike[str], revision: str | None) -> str | None:
    """The edition that a revision means, if the folder has editions. By default, the latest."""
    if not (known := list(editions(folder))):
        return None
    if revision not in (None, "main", *known):
        raise ValueError(f"{folder} has no revision {revision!r}; use one of {', '.join(known)}, or upgrade")
    return revision if revision in known else known[-1]


def base_revision(base: str | os.PathLike[str], adapter: str | os.PathLike[str]) -> str | None:
    """The revision of its base that the adapter in a folder was trained on."""
    settings = json.loads(Path(adapter, ADAPTER_CONFIG_NAME).read_bytes())
    if settings.get("revision") or not editions(base):
        return settings.get("revision")
    # The untrained edition's head has no weights, so its adapters list a head and hold none.
    listed = "decision_head" in (settings.get("modules_to_save") or ())
    held = any("decision_head." in name for name in weight_names(Path(adapter, ADAPTER_SAFE_WEIGHTS_NAME)))
    return UNTRAINED if listed and not held else FIRST_TRAINED


def mark_adapters(configs: Iterable[Any], origin: str, edition: str) -> None:
    """Note the edition in PEFT configs. Refuse a saved adapter of another edition, whose answers would be wrong."""
    for config in configs:
        same_folder = Path(config.base_model_name_or_path or "").name == Path(origin).name
        fitting = [config.revision] if config.revision else [FIRST_TRAINED, UNTRAINED]
        if config.inference_mode and same_folder and edition not in fitting:
            raise ValueError(
                f"this adapter was trained on {fitting[0]} of {origin}, and the model is {edition}; pass the "
                f"adapter's folder to openjev.load or AutoModel, or load the model with revision={fitting[0]!r}"
            )
        config.revision = edition
