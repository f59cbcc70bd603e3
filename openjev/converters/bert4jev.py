"""`ukung/bert4jev` and `com-kotobalabs/open-jev-deberta-v3-large`: the span family."""

from __future__ import annotations

from ..checkpoints_openjev import read_weights
from ..configuration_openjev import OpenJevConfig
from .release import Release, Source

SETTINGS = "open_jev_config.json"


def read(source: Source) -> Release:
    settings = source.json(SETTINGS)
    pool = settings["pool"]
    settings.expect("pool", "span", "q-opt", "opt")
    config = OpenJevConfig(
        source.config(),
        "span",
        layout={
            "markers": ["[STATE]", "[Q]", "[OPT]"],
            "descriptions": False,
            "max_state_tokens": settings.positive("max_state_tokens", 256),
            "read_markers": pool != "span",
        },
        head={"options_only": pool == "opt"},
        max_branch_tokens=settings.positive("max_len", 512),
        calibration={"temperatures": {"default": settings.positive("temperature", 1.0)}},
    )
    head = read_weights(source.path("head.safetensors"))
    return Release(config, source.tokenizer(), source.weights(), head, head_prefixes={"scorer.": ""})
