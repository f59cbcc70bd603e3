"""Which of a model's parameters train, in what precision, and how the result is saved."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from .arguments import DecisionTrainingArguments

HEAD = "decision_head"


def make_trainable(model: Any, args: DecisionTrainingArguments, peft_config: PeftConfig | None = None) -> Any:
    """The model with adapters attached or layers frozen, as asked, and everything that trains in float32."""
    if isinstance(model, PeftModel):
        include_head(model)
    elif peft_config or args.lora_rank:
        if any(hasattr(module, "base_layer") for module in model.modules()):
            raise ValueError(
                "this model holds an adapter already, which a new one would replace; pass the earlier trainer's "
                "`model` to go on training it, or merge it first"
            )
        config = copy.deepcopy(peft_config) or lora_config(model, args)
        config.modules_to_save = sorted({*(config.modules_to_save or ()), HEAD})
        config.task_type = None  # PEFT's task classes would pass arguments that the model does not take.
        model = get_peft_model(model, config)
    elif args.head_only or args.frozen_layers:
        model.backbone.requires_grad_(False)
        if not args.head_only:
            for layer in upper_layers(model, args.frozen_layers).values():
                layer.requires_grad_(True)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("these settings leave no parameter to train; set lora_rank, or unfreeze some layers")
    # Small updates vanish in half-precision weights, and float16 gradients underflow without the scaler of `fp16`.
    if any(p.dtype != torch.float32 for p in trained) or (model.backbone.dtype == torch.float16 and not args.fp16):
        model.float()
    if args.disable_dropout:
        disable_dropout(model)
    return model


def disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name in ("dropout", "attention_dropout"):  # Attention keeps its rate as a plain number.
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


def upper_layers(model: Any, frozen: float) -> dict[str, nn.Module]:
    """The backbone's layers by name, without the lowest: a count of them, or a share."""
    lists = [item for item in model.backbone.named_modules(prefix="backbone") if isinstance(item[1], nn.ModuleList)]
    name, layers = max(lists, key=lambda item: sum(parameter.numel() for parameter in item[1].parameters()))
    first = int(frozen if frozen >= 1 else frozen * len(layers) + 1e-6)
    if first >= len(layers):
        raise ValueError(f"frozen_layers is {first} and the backbone has {len(layers)}; use head_only to freeze all")
    return {f"{name}.{index}": layers[index] for index in range(first, len(layers))}


def lora_config(model: Any, args: DecisionTrainingArguments) -> LoraConfig:
    targets = [
        name
        for prefix, layer in upper_layers(model, args.frozen_layers).items()
        for name, module in layer.named_modules(prefix=prefix)
        if isinstance(module, nn.Linear | Conv1D)
    ]
    return LoraConfig(r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules=targets)


def include_head(model: PeftModel) -> None:
    """Have an adapter that is attached already train and save the head too."""
    base, config = model.get_base_model(), model.active_peft_config
    head = getattr(base, HEAD)
    if isinstance(head, ModulesToSaveWrapper):
        return
    if any(hasattr(module, "base_layer") for module in head.modules()):
        raise ValueError("this adapter reaches into the head; pass the plain model, and the config as peft_config")
    wrapper = ModulesToSaveWrapper(head, model.active_adapter)
    wrapper.modules_to_save.requires_grad_(True)  # It copies a head that PEFT has frozen.
    setattr(base, HEAD, wrapper)
    config.modules_to_save = [*(config.modules_to_save or ()), HEAD]


def configure_sharding(model: Any, plugin: Any) -> None:
    """Fit Accelerate's FSDP settings to a decision model."""
    if plugin.fsdp_version != 2:
        raise ValueError("only FSDP2 is supported; set fsdp_version to 2")
    # Autocast runs the backbone in half precision. FSDP's own cast would take the head too.
    plugin.mixed_precision_policy = torch.distributed.fsdp.MixedPrecisionPolicy()
    if not plugin.transformer_cls_names_to_wrap:  # A backbone's own list may be empty, as DeBERTa's is.
        layers = upper_layers(model, 0).values()
        plugin.transformer_cls_names_to_wrap = sorted({type(layer).__name__ for layer in layers})


def save_standalone(model: Any, folder: str | os.PathLike[str], dtype: str | None = None) -> None:
    """Save a folder that `AutoModel` loads by itself: thin if it can be, and otherwise whole, with adapters merged."""
    adapted = isinstance(model, PeftModel)
    base = model.get_base_model() if adapted else model
    source = base.config.base_checkpoint
    # A folder on this disk is no base for a model that may be pushed.
    published = source and source["revision"] and (base.loaded_thin or not base.name_or_path)
    low_rank = all(
        isinstance(module.base_layer, nn.Linear) and hasattr(module, "lora_A") and not module.lora_variant
        for module in base.modules()
        if hasattr(module, "base_layer")
    )
    untouched = not any(p.requires_grad for name, p in base.backbone.named_parameters() if "lora_" not in name)
    if published and low_rank and untouched:
        base.save_pretrained(folder, thin=True, dtype=dtype)
    else:
        (copy.deepcopy(model).merge_and_unload() if adapted else model).save_pretrained(folder, dtype=dtype)
