"""A whole run as settings: where it starts, what is held out, and its stages. The defaults suit a CPU."""

from __future__ import annotations

import copy
import difflib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
import yaml
from transformers import AutoTokenizer, set_seed
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..backbones_openjev import is_causal
from ..calibration_openjev import without_fits
from ..configuration_openjev import OpenJevConfig
from ..converters import READERS, Source
from ..heads_openjev import CLASSIFIERS
from ..loading import load
from ..modeling_openjev import OpenJevModel
from .arguments import DecisionTrainingArguments
from .callback import REPLAY_SHARE
from .objectives import parse_loss

SMALL_HEAD = {"set_dim": 128, "set_layers": 2, "set_heads": 4, "ffn_dim": 512}
TRAINING: dict[str, Any] = {
    "per_device_train_batch_size": 16,
    "learning_rate": 7e-4,
    "head_learning_rate": 3e-4,
    "warmup_steps": 0.05,
    "lora_rank": 16,
    "frozen_layers": 1 / 3,
    "max_options": 6,
    "disable_dropout": True,
    "logging_steps": 25,
    "save_steps": 50,
    "save_total_limit": 1,
    "report_to": "none",
    "disable_tqdm": False,
}
FULL_RATE = 2e-5  # for the backbone's own weights
RL_RATE_SHARE = 0.2
# A small table gets more epochs, until the model has seen about this many rows.
ENOUGH_ROWS, FEWEST_EPOCHS, MOST_EPOCHS = 1600, 2, 8


@dataclass
class Recipe:
    """The keys of a config file. docs/training.md describes each."""

    model: str | None = None
    subfolder: str | None = None
    revision: str | None = None
    family: str | None = None
    head: dict[str, Any] | None = None
    teacher: str | None = None
    unlabelled: bool = False

    test_share: float = 0.1
    calibration_share: float = 0.1
    selection_share: float = 0.0
    max_held_out: int | None = None
    split_by: str | None = None
    split_seed: int = 0

    training: dict[str, Any] = field(default_factory=dict)
    rl: str | None = None
    rl_share: float = 0.3
    rl_training: dict[str, Any] = field(default_factory=dict)
    replay_share: float = REPLAY_SHARE
    must_replay: list[int] = field(default_factory=list)

    save_dtype: str | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        _check_settings(settings, cls, "")
        return cls(**settings)

    def __post_init__(self) -> None:
        for section in ("training", "rl_training"):
            _check_settings(getattr(self, section), DecisionTrainingArguments, f"{section}.")
            for key in {"output_dir", "push_to_hub"} & set(getattr(self, section)):
                raise ValueError(f"{section}.{key} is not for a recipe; use --output and --push-to-hub")
        if self.unlabelled and not self.teacher:
            raise ValueError("unlabelled rows need a model to label them; name one with --teacher")
        if self.rl:
            parse_loss(self.rl)
        if not 0 < self.rl_share <= 1:
            raise ValueError(f"rl_share must be above 0 and at most 1, not {self.rl_share}")
        if self.save_dtype not in (None, "float32", "bfloat16", "float16"):
            raise ValueError(f"save_dtype must be float32, bfloat16 or float16, not {self.save_dtype!r}")

    def arguments(self, output_dir: str, rows: int, gpu_dtype: str, rl: bool = False) -> DecisionTrainingArguments:
        """One stage's arguments. The second stage inherits the first's, at lower rates and for one epoch."""
        epochs = min(max(math.ceil(ENOUGH_ROWS / rows), FEWEST_EPOCHS), MOST_EPOCHS)
        settings: dict[str, Any] = {**TRAINING, "num_train_epochs": epochs}
        if self.training.get("head_only") or self.training.get("lora_rank") == 0:
            settings |= {"lora_rank": 0, "learning_rate": FULL_RATE}
        if torch.cuda.is_available() and not (self.training.get("use_cpu") or {"fp16", "bf16"} & set(self.training)):
            settings |= _mixed_precision(gpu_dtype)
        if self.selection_share:
            settings |= {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        settings |= self.training
        if rl:
            if self.rl_share < 1:
                rates = [key for key in ("learning_rate", "head_learning_rate") if settings[key]]
                settings |= {key: settings[key] * RL_RATE_SHARE for key in rates} | {"num_train_epochs": 1}
            settings |= self.rl_training
        return DecisionTrainingArguments(output_dir, **settings)

    def starting_model(self) -> Any:
        """The model to train, in float32 on the CPU. Every call gives the same weights."""
        set_seed(self.training.get("seed", DecisionTrainingArguments.seed))
        if self.model and self._is_backbone():
            family = self.family or ("readout" if self._is_chat_model() else "branch")
            return OpenJevModel.from_backbone(self.model, family, revision=self.revision, head=self._head(family))
        model = load(self.model, dtype=torch.float32, device="cpu", subfolder=self.subfolder, revision=self.revision)

        # The entailment family runs the state again for every option. The same weights can run it once.
        can_branch = model.config.family == "entailment" and model.backbone.config.model_type in CLASSIFIERS
        if can_branch and self.family in (None, "branch"):
            return _as_branch_model(model, self._head("branch"))
        if self.family not in (None, model.config.family) or self.head not in (None, model.config.head):
            raise ValueError(f"this is a {model.config.family} model with a head already; leave out family and head")
        return model

    def commit(self) -> str | None:
        """The starting model's commit, if it comes from the Hub."""
        if self.model is None or os.path.isdir(self.model):
            return None
        path = next(filter(None, map(self._source.find, (CONFIG_NAME, *READERS, ADAPTER_CONFIG_NAME))))
        return path.parts[path.parts.index("snapshots") + 1]

    @property
    def _source(self) -> Source:
        return Source(str(self.model), self.subfolder or "", {"revision": self.revision})

    def _is_backbone(self) -> bool:
        source = self._source
        if self.subfolder or not source.find(CONFIG_NAME) or any(map(source.find, READERS)):
            return False
        return source.json(CONFIG_NAME).get("model_type") != OpenJevConfig.model_type

    def _is_chat_model(self) -> bool:
        tokenizer = AutoTokenizer.from_pretrained(self.model, revision=self.revision, trust_remote_code=False)
        return is_causal(self._source.config()) and bool(tokenizer.chat_template)

    def _head(self, family: str) -> dict[str, Any]:
        return self.head if self.head is not None else SMALL_HEAD if family == "branch" else {}


def _as_branch_model(entailment: OpenJevModel, head: dict[str, Any]) -> OpenJevModel:
    config = copy.deepcopy(entailment.config)
    config.update({"family": "branch", "head": head, "layout": {}})
    config.text_config, config.name_or_path = entailment.backbone.config, ""
    config.calibration = without_fits(config.calibration)
    model = OpenJevModel(config, entailment.backbone).eval()
    model.tokenizer = entailment.tokenizer
    return model


def _mixed_precision(gpu_dtype: str) -> dict[str, bool]:
    """bfloat16 cannot overflow, so it comes first. A GPU without it gets float16, if the model is sound in that."""
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return {"bf16": True}
    return {"fp16": gpu_dtype == "float16"}


class _Loader(yaml.SafeLoader):
    """PyYAML would read 4e-6 as a string."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+(\.\d*)?[eE][-+]?\d+$"), list("0123456789"))


def parse_yaml(text: str, place: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{place} is not valid YAML: {error}") from None


def _check_settings(settings: Mapping[str, Any], kind: Any, prefix: str) -> None:
    """Refuse a key that is no field of the dataclass `kind`, and a value of the wrong sort for its field."""
    known = {item.name: str(item.type) for item in fields(kind) if item.init}
    for key, value in settings.items():
        if key not in known:
            close = difflib.get_close_matches(str(key), known, 1)
            remedy = f"did you mean {prefix}{close[0]}?" if close else "see docs/training.md"
            raise ValueError(f"unknown setting {prefix}{key}; {remedy}")
        allowed = re.findall(r"\b(?:bool|int|float|str|list|dict|None)\b", re.sub(r"\[.*?\]", "", known[key]))
        found = "None" if value is None else type(value).__name__
        if allowed and found not in allowed and not (found == "int" and "float" in allowed):
            raise ValueError(f"{prefix}{key} must be {' or '.join(allowed)}, not {value!r}")
