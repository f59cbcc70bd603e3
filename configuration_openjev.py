"""The configuration of a decision model: a family, a backbone and their settings."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

FORMAT_VERSION = 1


class OpenJevConfig(PreTrainedConfig):
    """
    Args:
        text_config: The backbone's own configuration.
        family: Which layout and head to use, such as "branch" or "entailment".
        backbone_class: The Transformers auto class that builds the backbone.
        layout: Keyword arguments of the family's layout.
        head: Keyword arguments of the family's head.
        max_branch_tokens: The longest sequence that any token may see: the state, one question and one option.
        max_request_tokens: The most tokens of text in one request, the state counted once.
        gpu_dtype: The backbone's precision on a GPU, unless the caller names one. By default float16.
        calibration: Keyword arguments of `Calibration`.
        base_checkpoint: `{"name": ..., "revision": ...}` of the checkpoint that the backbone started from.
        thin: Whether the saved files hold only what differs from `base_checkpoint`.
        trained_on: Hashes of the data sets that `openjev train` used, so that calibration can leave their rows out.
        format_version: The version of this file format.
    """

    model_type = "openjev"
    sub_configs = {"text_config": AutoConfig}
    has_no_defaults_at_init = True

    def __init__(
        self,
        text_config: PreTrainedConfig | dict[str, Any],
        family: str = "branch",
        backbone_class: str = "AutoModel",
        layout: dict[str, Any] | None = None,
        head: dict[str, Any] | None = None,
        max_branch_tokens: int = 512,
        max_request_tokens: int = 65536,
        gpu_dtype: str | None = None,
        calibration: dict[str, Any] | None = None,
        base_checkpoint: dict[str, Any] | None = None,
        thin: bool = False,
        trained_on: list[dict[str, str]] | None = None,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"this checkpoint has format version {format_version}, newer than the version {FORMAT_VERSION} that "
                "this code reads; upgrade openjev-transformers"
            )
        self.text_config = AutoConfig.for_model(**text_config) if isinstance(text_config, dict) else text_config
        self.family = family
        self.backbone_class = backbone_class
        self.layout = layout or {}
        self.head = head or {}
        self.max_branch_tokens = max_branch_tokens
        self.max_request_tokens = max_request_tokens
        # Nothing has kept the activations of a model trained in bfloat16 within the range of float16.
        self.gpu_dtype = gpu_dtype or ("bfloat16" if self.text_config.dtype == torch.bfloat16 else "float16")
        self.calibration = calibration or {}
        self.base_checkpoint = base_checkpoint
        self.thin = thin
        self.trained_on = trained_on or []
        self.format_version = format_version
        kwargs["custom_pipelines"] = {"decision": {"impl": "pipeline_openjev.DecisionPipeline", "pt": ["AutoModel"]}}
        super().__init__(**kwargs)

    @property
    def hidden_size(self) -> int:
        return self.text_config.get_text_config().hidden_size


OpenJevConfig.register_for_auto_class()
