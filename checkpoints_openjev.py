"""Checkpoint files: thin ones that hold only what differs from a published backbone, and saves that fail safely."""

from __future__ import annotations

import filecmp
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from .configuration_openjev import OpenJevConfig

Weights: TypeAlias = dict[str, Tensor]

# A thin checkpoint's weights. Each tensor replaces the base's, except that `X.up @ X.down` is added to `X`.
DELTA_NAME = "delta.safetensors"
_WEIGHT_FILES = re.compile(r"(delta|model(-\d+-of-\d+)?)\.safetensors(\.index\.json)?")
# The parts of a weight's name that PEFT adds when it wraps a module.
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save\.[^.]+)(?=\.)")


def load_backbone(config: OpenJevConfig, dtype: Any, **hub: Any) -> PreTrainedModel:
    """The published backbone that `config.base_checkpoint` names. Any code in its repository is ignored."""
    if not config.base_checkpoint:
        raise ValueError("this model's backbone is no published checkpoint, so it has no thin form; save it whole")
    load = partial(
        getattr(transformers, config.backbone_class).from_pretrained,
        config.base_checkpoint["name"],
        revision=config.base_checkpoint["revision"],
        config=config.text_config,
        dtype=dtype,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    try:  # A commit never changes, so the Hub need not be asked about a cached one.
        cached = {} if hub.get("force_download") else {"local_files_only": True}
        backbone, report = load(**hub | cached, adapter_kwargs=dict(cached))  # The auto classes look for an adapter.
    except OSError:
        _check_reachable(config.base_checkpoint, hub)
        backbone, report = load(**hub)
    # Checkpoints trained on masked words often have no pooler, and only a classifier would use it.
    missing = [
        key for key in report["missing_keys"] if not (key.startswith("pooler.") and backbone.base_model is backbone)
    ]
    refuse_mismatch(
        config.base_checkpoint["name"], {"missing_keys": missing, "mismatched_keys": report["mismatched_keys"]}
    )
    return backbone


def _check_reachable(base: Mapping[str, Any], hub: Mapping[str, Any]) -> None:
    """Transformers would retry each name that weights may have, for minutes, and then report a missing file."""
    if os.path.isdir(base["name"]):
        return
    try:
        hf_hub_download(base["name"], CONFIG_NAME, revision=base["revision"], **hub)
    except LocalEntryNotFoundError:
        raise ConnectionError(
            f"this model's backbone, {base['name']}, is not in the cache, and the Hub is out of reach or switched "
            "off; check the connection and HF_HUB_OFFLINE. Once it has been downloaded, no connection is needed"
        ) from None


def refuse_mismatch(source: Any, report: Mapping[str, Any]) -> None:
    """Transformers only warns of missing and extra tensors, and then answers with random weights."""
    faults = {"missing_keys": "lacks", "unexpected_keys": "has unexpected", "mismatched_keys": "has mis-shaped"}
    for entry, fault in faults.items():
        if names := sorted(key if isinstance(key, str) else key[0] for key in report.get(entry, ())):
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise ValueError(f"the checkpoint {source} {fault} tensors: {', '.join(names[:5])}{more}")


@contextmanager
def naming_damage(source: Any) -> Iterator[None]:
    """The errors of safetensors do not say which file they are about."""
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"{source} is damaged ({error}); download or copy it again") from None


def read_weights(path: str | os.PathLike[str]) -> Weights:
    with naming_damage(path):
        return load_file(path)


def weight_names(path: str | os.PathLike[str]) -> list[str]:
    with naming_damage(path), safe_open(path, "pt") as file:
        return file.keys()


def low_rank_part(delta: Weights) -> Weights:
    return {name: tensor for name, tensor in delta.items() if name.endswith((".up", ".down"))}


def apply_delta(backbone: PreTrainedModel, delta: Weights) -> Weights:
    """All the weights of a decision model, from its base backbone and a thin checkpoint's tensors."""
    weights = backbone.state_dict(prefix="backbone.")
    factors = low_rank_part(delta)
    for name in {name.rpartition(".")[0] for name in factors}:
        update = factors[f"{name}.up"].float() @ factors[f"{name}.down"].float()
        weights[name] = (weights[name] + update).to(weights[name].dtype)
    return weights | {name: tensor for name, tensor in delta.items() if name not in factors}


def make_delta(model: PreTrainedModel, merged: Weights) -> Weights:
    """A thin checkpoint's tensors. `merged` are the low-rank factors that went into the model when it was loaded."""
    base = apply_delta(load_backbone(model.config, model.backbone.dtype), merged)
    weights, factors = split_adapters(model)
    changed = {name: w.cpu() for name, w in weights.items() if name not in base or not torch.equal(w.cpu(), base[name])}
    delta = {name: factor for name, factor in merged.items() if name.rpartition(".")[0] not in changed} | changed
    for name, (up, down) in factors.items():
        if name in changed:
            delta[name] = changed[name] + up @ down
            continue
        for part, factor, dim in ((f"{name}.up", up, 1), (f"{name}.down", down, 0)):
            delta[part] = torch.cat([delta[part].float(), factor], dim) if part in delta else factor
    return delta


def whole_weights(model: nn.Module) -> Weights:
    """The model's weights, with any LoRA that PEFT has attached folded in."""
    weights, factors = split_adapters(model)
    for name, (up, down) in factors.items():
        weights[name] = (weights[name].cpu() + up @ down).to(weights[name].dtype)
    return weights


def split_adapters(model: nn.Module) -> tuple[Weights, dict[str, tuple[Tensor, Tensor]]]:
    """The model's weights under their plain names, and the (up, down) factors of any LoRA that PEFT has attached."""
    factors = {}
    for name, module in model.named_modules():
        if hasattr(module, "base_layer"):
            plain_lora = hasattr(module, "lora_A") and isinstance(module.base_layer, nn.Linear)
            if not plain_lora or module.lora_variant or module.merged or len(module.lora_A) != 1:
                raise ValueError(f"{name} holds more than one plain LoRA; call merge_and_unload() before saving")
            (adapter,) = module.lora_A
            up, down = (part[adapter].weight.detach().float().cpu() for part in (module.lora_B, module.lora_A))
            factors[f"{name}.weight"] = up * module.scaling[adapter], down
    weights = {
        _WRAPPERS.sub("", name): tensor
        for name, tensor in model.state_dict().items()
        if ".lora_" not in name and ".original_module." not in name
    }
    return weights, factors


def cast(weights: Weights, dtype: torch.dtype | None) -> Weights:
    """The weights in `dtype`, with tied ones still tied."""
    if dtype is None:
        return weights
    copies: dict[tuple[Any, ...], Tensor] = {}
    result = {}
    for name, tensor in weights.items():
        if (key := (tensor.data_ptr(), tensor.shape)) not in copies:
            copies[key] = tensor.to(dtype) if tensor.is_floating_point() else tensor
            if not copies[key].isfinite().all():
                raise ValueError(f"{name} is not finite in {dtype}; save in bfloat16 or float32")
        result[name] = copies[key]
    return result


def check_destination(folder: str | os.PathLike[str], config: OpenJevConfig) -> None:
    """Refuse a folder in which a model would destroy, or be confused with, what is there."""
    if config.base_checkpoint and Path(config.base_checkpoint["name"]) == Path(folder).resolve():
        raise ValueError(f"{folder} holds this model's own backbone, which would be lost; save to another folder")
    if Path(folder, ADAPTER_CONFIG_NAME).exists():
        raise ValueError(f"{folder} holds a PEFT adapter, which would be applied to this model; save to another folder")


def refuse_rounding(folder: str | os.PathLike[str], origin: str, dtype: torch.dtype) -> None:
    """A model that was loaded in half precision must not replace the only copy of its full weights unasked."""
    if origin and Path(origin).resolve() == Path(folder).resolve() and Path(folder, CONFIG_NAME).exists():
        stored = OpenJevConfig.from_pretrained(folder).dtype or torch.float32
        if stored.itemsize > dtype.itemsize:
            raise ValueError(
                f"saving in {dtype} would round the {stored} weights in {folder}; save to another folder, load the "
                "model in its stored precision, or pass dtype= to round them"
            )


@contextmanager
def staged(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` only once all are written.

    So a full disk or an interrupt leaves an earlier model whole, and links in `folder` are never written through.
    """
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        stage = Path(scratch)
        yield stage
        with tempfile.TemporaryDirectory(dir=stage) as probes:
            (probe := Path(probes, "mode")).touch()
            for path in stage.rglob("*.safetensors"):  # Safetensors ignores the umask, and lets only the owner read.
                shutil.copymode(probe, path)
        written = {path.relative_to(stage) for path in stage.rglob("*") if path.is_file()}
        for path in written:
            target = folder / path
            target.parent.mkdir(parents=True, exist_ok=True)
            if not (target.is_symlink() and target.exists() and filecmp.cmp(target, stage / path, shallow=False)):
                os.replace(stage / path, target)
        if any(_WEIGHT_FILES.fullmatch(path.name) for path in written):
            for path in folder.iterdir():
                if _WEIGHT_FILES.fullmatch(path.name) and path.relative_to(folder) not in written:
                    path.unlink()
