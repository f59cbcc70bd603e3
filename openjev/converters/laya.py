"""`convaiinnovations/laya`: the marker family, which is also written back in this format."""

from __future__ import annotations

import copy
import math
import os
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.utils import SAFE_WEIGHTS_NAME, logging

from ..calibration_openjev import bucket
from ..checkpoints_openjev import cast, staged
from ..configuration_openjev import OpenJevConfig
from ..data.files import write_json
from ..questions_openjev import QUESTION_TYPES
from .release import SPECIAL_TOKENS, Release, Source, check_tensors, rename

SETTINGS = "rl_agent_config.json"
HEAD_PREFIXES = {"layers.": "head.layers."}
OPTION_TOKENS = 48
COLDEST, HOTTEST = 0.5, 5.0  # Laya clamps every temperature to this range.
BUCKETS = [bucket(kind, count) for kind in QUESTION_TYPES for count in (2, 3, 6, 11)]

logger = logging.get_logger(__name__)


def read(source: Source) -> Release:
    settings = source.json(SETTINGS)

    def part(folder: str, file: str) -> tuple[Source, str]:
        """A checkpoint may leave out its encoder's config or its tokenizer, which then are those of the base."""
        if source.find(folder + file):
            return source, folder
        return Source(settings["encoder"], hub={key: source.hub[key] for key in source.hub if key != "revision"}), ""

    encoder, folder = part("encoder/", "config.json")
    by_type = dict(zip(QUESTION_TYPES, settings.get("temperature") or (), strict=False))
    temperatures = by_type | (settings.get("temperature_by_options") or {})
    config = OpenJevConfig(
        encoder.config(folder + "config.json"),
        "marker",
        layout={
            "max_question_tokens": settings.positive("head_max_len", 192),
            "max_option_tokens": OPTION_TOKENS,
            "parallel": settings.expect("option_layout", "sequential", "parallel") == "parallel",
        },
        head={"layers": settings["head_layers"]},
        max_branch_tokens=settings.positive("max_len", 512),
        gpu_dtype="bfloat16" if settings.get("amp_dtype") == "bf16" else "float16",
        calibration={"temperatures": {key: _clamp(value) for key, value in temperatures.items()}},
    )
    weights = source.weights()
    shapes = _unread_shapes(config.hidden_size, len(settings.get("act_costs") or ()))
    check_tensors(source, {name: weights.pop(name) for name in shapes if name in weights}, shapes)
    backbone = {name: weights.pop(name) for name in list(weights) if name.startswith("encoder.")}
    tokenizer = Source.tokenizer(*part("tokenizer/", "tokenizer.json"))
    return Release(config, tokenizer, backbone, weights, "encoder.", HEAD_PREFIXES)


def _clamp(temperature: Any) -> float:
    usable = type(temperature) in (int, float) and math.isfinite(temperature)
    return min(max(temperature, COLDEST), HOTTEST) if usable else 1.0


def _unread_shapes(width: int, actions: int) -> dict[str, tuple[int, ...]]:
    """Tensors that the format requires and that no answer depends on."""
    return {
        "temperature": (len(QUESTION_TYPES),),
        "act_head.0.weight": (256, width + 4),
        "act_head.0.bias": (256,),
        "act_head.2.weight": (actions + 1, 256),
        "act_head.2.bias": (actions + 1,),
    }


def export_laya(model: Any, folder: str | os.PathLike[str], dtype: torch.dtype | None = None) -> None:
    """Write a model of the marker family as the `laya` package reads it.

    Args:
        dtype: The precision to store. By default, the model's own.
    """
    config, layout, tokenizer = model.config, model.layout, model.tokenizer
    if config.family != "marker":
        raise ValueError(f"Laya's layout holds only the marker family, and this model is of the {config.family} family")
    if any(".lora_" in name for name in model.state_dict()):
        raise ValueError("Laya's layout holds no adapters; call merge_and_unload() first")
    if None in (tokenizer.cls_token, tokenizer.sep_token, tokenizer.mask_token, tokenizer.pad_token):
        raise ValueError("Laya's layout needs a tokenizer with cls, sep, mask and pad tokens; use an encoder backbone")
    settings = {
        "encoder": (config.base_checkpoint or {}).get("name", config.text_config.model_type),
        "head_layers": len(model.decision_head.layers),
        "max_len": config.max_branch_tokens,
        "head_max_len": layout.max_question_tokens,
        "option_layout": "parallel" if layout.parallel else "sequential",
        "act_costs": {"escalate": 0.5},
        "amp_dtype": "bf16" if config.gpu_dtype == "bfloat16" else "fp16",
        **_temperatures(config.calibration),
    }
    if layout.max_option_tokens != OPTION_TOKENS:
        logger.warning(f"Laya's runtimes cut every option at {OPTION_TOKENS} tokens, which this model does not")

    weights = model.backbone.state_dict(prefix="encoder.")
    weights |= {rename(name, HEAD_PREFIXES): tensor for name, tensor in model.decision_head.state_dict().items()}
    weights |= {name: torch.zeros(shape) for name, shape in _unread_shapes(config.hidden_size, 1).items()}
    weights = cast(weights, dtype) | {"temperature": torch.tensor(settings["temperature"])}
    names = {name: str(token) for name in SPECIAL_TOKENS if (token := getattr(tokenizer, name))}
    names |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    with staged(folder) as stage:
        save_file({name: w.contiguous() for name, w in weights.items()}, stage / SAFE_WEIGHTS_NAME, {"format": "pt"})
        model.backbone.config.save_pretrained(stage / "encoder")
        (stage / "tokenizer").mkdir()
        (stage / "tokenizer/tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
        inputs = {"model_input_names": ["input_ids", "attention_mask"]}
        write_json(stage / "tokenizer/tokenizer_config.json", names | inputs)
        write_json(stage / SETTINGS, settings)


def _temperatures(calibration: dict[str, Any]) -> dict[str, Any]:
    """The calibration in Laya's two entries, if they can hold it."""
    if others := [key for key, value in calibration.items() if value and key not in ("temperatures", "fitted")]:
        raise ValueError(
            f"Laya's layout holds only temperatures, and this calibration also has {', '.join(others)}; "
            "calibrate the model again with temperatures alone"
        )
    table = calibration.get("temperatures", {})
    by_type = {kind: float(table.get(kind, table.get("default", 1.0))) for kind in QUESTION_TYPES}
    by_bucket = {key: table[key] for key in BUCKETS if key in table}
    for key, temperature in (by_type | by_bucket).items():
        if not COLDEST <= temperature <= HOTTEST:
            raise ValueError(
                f"Laya's layout holds temperatures from {COLDEST} to {HOTTEST}, and this calibration has "
                f"{temperature:.4g} for {key}; change it in config.calibration, or keep OpenJev's format"
            )
    return {"temperature": list(by_type.values()), "temperature_by_options": by_bucket}
