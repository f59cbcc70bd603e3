"""What all released formats share: files in a folder or on the Hub, and a strict way from their tensors to a model."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ..checkpoints_openjev import Weights, read_weights, refuse_mismatch
from ..configuration_openjev import OpenJevConfig
from ..families_openjev import VISION_LANGUAGE_MODEL
from ..modeling_openjev import OpenJevModel
from ..tokenization_openjev import OpenJevTokenizer

SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class Settings(dict[str, Any]):
    """A JSON object that names its file when a key is missing."""

    origin = ""

    def __missing__(self, key: str) -> Any:
        raise ValueError(f"{self.origin} lacks the key {key!r}")

    def expect(self, key: str, *allowed: Any) -> Any:
        """The value of `key`, which must be one of `allowed`. If absent, it is the first of them."""
        if (value := self.get(key, allowed[0])) not in allowed:
            raise ValueError(f"{self.origin} has {key} {value!r}; this version reads {' or '.join(map(repr, allowed))}")
        return value

    def positive(self, key: str, default: float | None = None) -> Any:
        value = self[key] if default is None else self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"{self.origin} has {key} {value!r}; it must be a number above 0")
        return value


@dataclass
class Source:
    """A checkpoint's folder, here or on the Hub. Files are fetched one by one, so nothing unused is downloaded."""

    name: str
    subfolder: str = ""
    hub: dict[str, Any] = field(default_factory=dict)  # revision, token, cache_dir and the like

    def __str__(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    def find(self, file: str) -> Path | None:
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise ValueError(f"the checkpoint {self} lists the file {file!r}, which lies outside it")
        if os.path.isdir(self.name):
            return path if (path := Path(self.name, self.subfolder, file)).is_file() else None
        place = PurePosixPath(self.subfolder, file).as_posix()
        found = cached_file(self.name, place, _raise_exceptions_for_missing_entries=False, **self.hub)
        return Path(found) if found else None

    def path(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise FileNotFoundError(f"the checkpoint {self} lacks the file {file}; download or copy it again")
        return path

    def json(self, file: str) -> Settings:
        path = self.path(file)

        def to_settings(pairs: Mapping[str, Any]) -> Settings:
            settings = Settings(pairs)
            settings.origin = str(path)
            return settings

        try:
            content = json.loads(path.read_bytes(), object_hook=to_settings)
        except ValueError as error:
            raise ValueError(f"{path} is damaged ({error}); download or copy it again") from None
        if not isinstance(content, Settings):
            raise ValueError(f"{path} is damaged (it holds no JSON object); download or copy it again")
        return content

    def config(self, file: str = "config.json") -> PreTrainedConfig:
        """A stock backbone's config. Any pointer to the repository's own code is dropped."""
        if (model_type := self.json(file)["model_type"]) not in CONFIG_MAPPING:
            raise ValueError(
                f"{self} is a {model_type!r} model, which this version of Transformers does not know, and a "
                "repository's own code is never run; upgrade Transformers, or use another model"
            )
        settings = json.loads(self.path(file).read_bytes())
        return AutoConfig.for_model(**{key: settings[key] for key in settings if key != "auto_map"})

    def weights(self, folder: str = "") -> Weights:
        """The tensors of a saved Transformers model, whole or in shards. They are mapped from disk, not copied."""
        files = [SAFE_WEIGHTS_NAME]
        if not self.find(folder + SAFE_WEIGHTS_NAME) and self.find(folder + SAFE_WEIGHTS_INDEX_NAME):
            files = sorted(set(self.json(folder + SAFE_WEIGHTS_INDEX_NAME)["weight_map"].values()))
        return {name: tensor for file in files for name, tensor in read_weights(self.path(folder + file)).items()}

    def tokenizer(self, folder: str = "") -> OpenJevTokenizer:
        """`tokenizer.json` as it stands. Tokenizer classes rebuild parts of it, differently in each Transformers."""
        path, settings = self.path(folder + "tokenizer.json"), self.json(folder + "tokenizer_config.json")
        try:
            backend = Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{path} is damaged ({error}); download or copy it again") from None
        if self.find(folder + "special_tokens_map.json"):
            settings.update(self.json(folder + "special_tokens_map.json") | settings)
        named = {name: token for name in SPECIAL_TOKENS if (token := settings.get(name))}
        spellings = {name: token if isinstance(token, str) else token["content"] for name, token in named.items()}
        return OpenJevTokenizer(
            tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **spellings
        )


@dataclass
class Release:
    """A released checkpoint, in our terms.

    Args:
        backbone_prefix: What the release puts before the names of the backbone's tensors.
        head_prefixes: Where the release's names for the head's tensors start otherwise than ours: {ours: theirs}.
    """

    config: OpenJevConfig
    tokenizer: PreTrainedTokenizerBase
    backbone: Weights
    head: Weights
    backbone_prefix: str = ""
    head_prefixes: Mapping[str, str] = field(default_factory=dict)

    @property
    def stored_dtype(self) -> torch.dtype:
        return max(self.backbone.values(), key=torch.numel).dtype if self.backbone else torch.float32

    def build(self, source: Source, dtype: torch.dtype | str, device: torch.device) -> OpenJevModel:
        config = self.config
        classes = (
            MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if config.backbone_class == VISION_LANGUAGE_MODEL else MODEL_MAPPING
        )
        backbone, report = classes[type(config.text_config)].from_pretrained(
            None,
            config=config.text_config,
            state_dict={name.removeprefix(self.backbone_prefix): tensor for name, tensor in self.backbone.items()},
            dtype=dtype,
            device_map=device,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        report["mismatched_keys"] = [name for name, *_ in report["mismatched_keys"]]
        refuse_mismatch(source, {fault: [self.backbone_prefix + name for name in report[fault]] for fault in report})
        config.text_config, config.dtype = backbone.config, backbone.dtype

        model = OpenJevModel(config, backbone)
        ours = model.decision_head.state_dict()
        names = {rename(name, self.head_prefixes): name for name in ours}
        check_tensors(source, self.head, {theirs: ours[name].shape for theirs, name in names.items()})
        model.decision_head.load_state_dict({name: self.head[theirs] for theirs, name in names.items()})
        model.decision_head.to(device)
        model.tokenizer = self.tokenizer
        return model.eval()


def rename(name: str, prefixes: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)


def check_tensors(source: Source, found: Weights, shapes: Mapping[str, tuple[int, ...]]) -> None:
    report = {
        "missing_keys": shapes.keys() - found.keys(),
        "unexpected_keys": found.keys() - shapes.keys(),
        "mismatched_keys": [name for name in found.keys() & shapes.keys() if found[name].shape != shapes[name]],
    }
    refuse_mismatch(source, report)
