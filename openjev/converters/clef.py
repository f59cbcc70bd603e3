"""`Cloudflare/clef` and `clef-flash`: the joint family on a Qwen3.5 vision-language model."""

from __future__ import annotations

from ..checkpoints_openjev import read_weights
from ..configuration_openjev import OpenJevConfig
from ..families_openjev import VISION_LANGUAGE_MODEL
from .release import Release, Source

SETTINGS = "joint_head_config.json"
HEAD_SIZES = ("width", "heads", "feedforward", "routing_layers", "layers")
ROW_TOKENS = 16384  # The publisher's default, which is in none of the files.


def read(source: Source) -> Release:
    settings, backbone = source.json(SETTINGS), source.config()
    if unknown := sorted(settings.keys() - {*HEAD_SIZES, "hidden_size", "dropout"}):
        raise ValueError(f"{settings.origin} has the key {unknown[0]!r}, which this version does not read")
    source.json("config.json").expect("model_type", "qwen3_5")
    settings.expect("hidden_size", backbone.text_config.hidden_size)
    images = source.json("processor_config.json")["image_processor"]
    config = OpenJevConfig(
        backbone,
        "joint",
        VISION_LANGUAGE_MODEL,
        layout={"image_processor": {key: images[key] for key in images if key != "image_processor_type"}},
        head={key: settings[key] for key in HEAD_SIZES} | {"dropout": settings.get("dropout", 0.0)},
        max_branch_tokens=ROW_TOKENS,
        gpu_dtype="bfloat16",
    )
    return Release(config, source.tokenizer(), source.weights(), read_weights(source.path("joint_head.safetensors")))
