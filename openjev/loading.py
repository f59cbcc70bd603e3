"""`openjev.load`: any decision model, recognised from its files, on the best device and precision."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME

from .backbones_openjev import is_causal
from .checkpoints_openjev import naming_damage, weight_names
from .configuration_openjev import OpenJevConfig
from .converters import READERS, Source
from .editions_openjev import base_revision
from .heads_openjev import entailment_label
from .modeling_openjev import HUB_ARGUMENTS, OpenJevModel
from .precision_openjev import best_device, best_dtype

_NOT_SETTINGS = {"config", "tokenizer"}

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
    layout: Mapping[str, Any] | None = None,
    subfolder: str | None = None,
    **hub: Any,
) -> OpenJevModel:
    """Load a decision model; by default, the shipped one. No code from its repository is run.

    Args:
        name_or_folder: An OpenJev checkpoint, a release of OpenJev-4B, bert4jev, Laya or Clef, a PEFT adapter that
            was trained on one of those, an NLI model or a chat model.
        dtype: By default the best for the device. "stored" keeps that of the files.
        layout: Settings of the family's layout to change, such as `{"orders": 4}` for a chat model.
        hub: `revision`, `token`, `cache_dir`, `local_files_only` or `force_download`.
    """
    if unknown := sorted(hub.keys() - {"revision", *HUB_ARGUMENTS}):
        raise TypeError(f"load() got an unexpected keyword argument {unknown[0]!r}")
    name = os.path.expanduser(shipped_model() if name_or_folder is None else name_or_folder)
    model = _load(Source(name, subfolder or "", hub), dtype, _device(device))
    if layout:
        if unknown := sorted(layout.keys() - (inspect.signature(type(model.layout)).parameters.keys() - _NOT_SETTINGS)):
            raise ValueError(f"the layout of the {model.config.family} family has no setting {unknown[0]!r}")
        model.config.layout |= layout
        model.tokenizer = model.layout.tokenizer
    return model


def _load(source: Source, dtype: torch.dtype | str | None, device: torch.device) -> OpenJevModel:
    _check_reachable(source)
    has_config = source.find(CONFIG_NAME)
    if has_config and source.json(CONFIG_NAME).get("model_type") == OpenJevConfig.model_type:
        place = {"subfolder": source.subfolder, **source.hub}
        config = OpenJevConfig.from_pretrained(source.name, **place)
        # A thin checkpoint's precision is that of its changes alone, and its base may have more.
        dtype = _precision(dtype, config, None if config.thin else config.dtype, device)
        return OpenJevModel.from_pretrained(source.name, dtype=dtype, device_map=device, **place)
    for settings, read in READERS.items():
        if path := source.find(settings):
            release = read(source)
            model = release.build(source, _precision(dtype, release.config, release.stored_dtype, device), device)
            # PEFT has nowhere to note a subfolder.
            model.set_origin(path.parent if source.subfolder else source.name)
            return model
    if source.find(ADAPTER_CONFIG_NAME):
        return _load_adapter(source, dtype, device)
    if has_config:
        return _load_untrained(source, dtype, device)
    raise FileNotFoundError(
        f"found no model in {source}: it has none of {', '.join([CONFIG_NAME, *READERS, ADAPTER_CONFIG_NAME])}; "
        "check the name, the subfolder and the revision"
    )


def _check_reachable(source: Source) -> None:
    """Tell a missing folder from a Hub that does not answer. Transformers reports both as a missing file."""
    if os.path.isdir(source.name):
        if not Path(source.name, source.subfolder).is_dir():
            raise FileNotFoundError(f"there is no folder {source}; check the subfolder")
        return
    if os.path.isfile(source.name):
        raise NotADirectoryError(f"{source.name} is a file; give the folder that holds the model")
    try:
        validate_repo_id(source.name)
    except HFValidationError:
        raise FileNotFoundError(f"there is no folder {source.name}; check the path") from None
    try:
        hf_hub_download(source.name, CONFIG_NAME, subfolder=source.subfolder or None, **source.hub)
    except RemoteEntryNotFoundError:
        pass
    except LocalEntryNotFoundError:  # The Hub did not answer, so the other files are not waited for.
        source.hub = source.hub | {"local_files_only": True, "force_download": False}
        if not any(map(source.find, (CONFIG_NAME, *READERS, ADAPTER_CONFIG_NAME))):
            raise ConnectionError(
                f"{source} is no folder here and is not in the cache, and the Hub is out of reach or switched off; "
                "check the path, or the connection and HF_HUB_OFFLINE"
            ) from None
    except HfHubHTTPError as error:
        raise OSError(
            f"{source.name} is no folder here, and the Hub does not give it ({type(error).__name__}); check the "
            "name and the revision, and for a private or gated model run `hf auth login`"
        ) from error


def _load_adapter(source: Source, dtype: torch.dtype | str | None, device: torch.device) -> OpenJevModel:
    from peft import PeftModel  # It takes seconds to import.

    settings = source.json(ADAPTER_CONFIG_NAME)
    if not settings.get("base_model_name_or_path"):
        raise ValueError(f"{settings.origin} names no base model; load the base, then call model.load_adapter")
    name, weights = settings["base_model_name_or_path"], source.path(ADAPTER_SAFE_WEIGHTS_NAME)
    base = Source(name, hub=source.hub | {"revision": base_revision(name, weights.parent)})
    # An adapter of the bare backbone would match no layer here, and leave the base's answers as they are.
    if not any(".backbone." in key or ".decision_head." in key for key in weight_names(weights)):
        raise ValueError(
            f"the adapter {source} was not trained on a decision model; merge it into {base}, and load that"
        )
    # Merged, the model runs at full speed, and saves whole with any calibration that it is then given.
    model = PeftModel.from_pretrained(_load(base, dtype, device), str(weights.parent)).merge_and_unload()
    model.set_origin(weights.parent)
    model.loaded_thin = False
    return model.requires_grad_().eval()


def _load_untrained(source: Source, dtype: torch.dtype | str | None, device: torch.device) -> OpenJevModel:
    """An NLI model or a chat model, which answers with no head of ours."""
    config, name, hub = source.config(), source.name, source.hub
    if source.subfolder:
        if not os.path.isdir(name):
            patterns = [f"{source.subfolder}/*.{kind}" for kind in ("json", "safetensors", "jinja", "model", "txt")]
            name = snapshot_download(name, allow_patterns=patterns, **hub)
        name, hub = os.path.join(name, source.subfolder), {}
    nli = entailment_label(config) is not None
    tokenizer = (
        AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub) if nli or is_causal(config) else None
    )
    if not (nli or (tokenizer is not None and tokenizer.chat_template)):
        raise ValueError(
            f"{source} is no decision, NLI or chat model; to train one on it, use OpenJevModel.from_backbone"
        )
    if not nli and (source.find("decision.json") or source.find("decision_template.jinja")):
        raise ValueError(
            f"{source} has a prompt or labels of its own (decision.json); run it with pipeline('decision')"
        )
    dtype = _precision(dtype, OpenJevConfig(config), config.dtype, device)
    with naming_damage(f"a weights file of {source}"):
        model = OpenJevModel.from_backbone(
            name, "entailment" if nli else "readout", tokenizer=tokenizer, dtype=dtype, **hub
        )
    return model.to(device)


def _precision(
    asked: torch.dtype | str | None, config: OpenJevConfig, stored: torch.dtype | None, device: torch.device
) -> torch.dtype | str:
    if asked == "stored":
        return stored or torch.float32
    return best_dtype(config, device) if asked is None or asked == "auto" else asked


def _device(name: torch.device | str | None) -> torch.device:
    if name is None:
        return best_device()
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {name!r} ({error}); leave it out to get the best one") from None
