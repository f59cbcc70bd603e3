"""`OpenJevModel`: a backbone and a head that turn a packed batch into logits, and how it is built, loaded and saved."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
import transformers
from huggingface_hub import create_repo, upload_folder
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME, ModelOutput, cached_file

from .attention_openjev import Past, Tiling
from .calibration_openjev import without_fits
from .checkpoints_openjev import (
    DELTA_NAME,
    Weights,
    apply_delta,
    cast,
    check_destination,
    load_backbone,
    low_rank_part,
    make_delta,
    naming_damage,
    read_weights,
    refuse_mismatch,
    refuse_rounding,
    staged,
    whole_weights,
)
from .configuration_openjev import OpenJevConfig
from .deciding_openjev import DecisionMixin
from .editions_openjev import base_revision, choose_edition, editions, mark_adapters
from .families_openjev import VISION_LANGUAGE_MODEL, adapt, family_named
from .graphs_openjev import Graphs, round_up
from .inputs_openjev import Inputs, flatten, plan_inputs, unflatten
from .layouts_openjev import Layout
from .packing_openjev import Batch
from .precision_openjev import default_dtype
from .products_openjev import fast_products
from .states_openjev import StateCache
from .tokenization_openjev import OpenJevTokenizer

if TYPE_CHECKING:  # Transformers copies the files that this one imports, so these two travel with every save.
    from .jev_infer import OpenJev  # noqa: F401
    from .pipeline_openjev import DecisionPipeline  # noqa: F401

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "token")
UPLOAD_ARGUMENTS = ("repo_id", "private", "token", "commit_message", "create_pr")
DEFAULT_BRANCH_TOKENS = 8192


@dataclass
class DecisionOutput(ModelOutput):
    """
    Args:
        loss: The mean cross-entropy over questions, if `labels` were given.
        logits: [questions, most options] in float32, before calibration. Absent options are -inf.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None


class OpenJevModel(DecisionMixin, PreTrainedModel):
    """A typed decision model. Call `decide` for answers; `forward` is for training."""

    config_class = OpenJevConfig
    main_input_name = "batch"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _skip_keys_device_placement = ["backbone"]  # The head gets it as an argument, which Accelerate would move.
    _keep_in_fp32_modules_strict = ["decision_head"]

    def __init__(self, config: OpenJevConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        auto_class = getattr(transformers, config.backbone_class)
        self.backbone = backbone or auto_class.from_config(config.text_config, trust_remote_code=False)
        self.decision_head = family_named(config.family).head(config, **config.head).float()
        self.runner = adapt(self.backbone, config)
        self._layout: Layout | None = None
        self._graphs = Graphs()
        self.state_cache = StateCache()
        self.loaded_thin = False
        self._edition: str | None = None
        self._merged_factors: Weights = {}
        self.post_init()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config":  # Every way of attaching a first adapter sets this.
            self._mark_adapters()
            self.config.calibration = without_fits(self.config.calibration)

    def _mark_adapters(self) -> None:
        if self._edition:
            mark_adapters(getattr(self, "peft_config", {}).values(), self.name_or_path, self._edition)

    def _init_weights(self, module: nn.Module) -> None:
        """Backbones and heads set their own weights."""

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            raise ValueError("this model has no tokenizer; set model.tokenizer to its backbone's")
        return self._layout

    @property
    def tokenizer(self) -> OpenJevTokenizer | None:
        return self._layout.tokenizer if self._layout else None

    @tokenizer.setter
    def tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        wrapped = tokenizer if hasattr(tokenizer, "encode_text") else OpenJevTokenizer.wrap(tokenizer)
        self._layout = family_named(self.config.family).layout(self.config, wrapped, **self.config.layout)

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module | None:
        return self.backbone.get_output_embeddings()

    def set_output_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_output_embeddings(value)

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_input_embeddings(value)

    def forward(self, batch: Batch, labels: Tensor | None = None) -> DecisionOutput:
        """
        Args:
            batch: Questions from `encode`, gathered by `Batch.of` or `pack`.
            labels: Each question's right option, [questions], or its target distribution, shaped as the logits.
        """
        device = self.device
        if device.type == "meta":  # Offloaded weights, whose hooks move the inputs.
            device = torch.device("cpu")
        if self.training:  # PEFT adds further adapters without a word to the model.
            self._mark_adapters()
        logits = self._run(batch, device)
        if labels is None:
            return DecisionOutput(logits=logits)
        if self.training:
            self.config.calibration = without_fits(self.config.calibration)
        log_p, labels = logits.log_softmax(dim=1), labels.to(logits.device)
        if labels.dim() == 1:
            return DecisionOutput(nn.functional.nll_loss(log_p, labels), logits)
        return DecisionOutput(-(labels * log_p.masked_fill(labels == 0, 0)).sum(dim=1).mean(), logits)

    def _run(self, batch: Batch, device: torch.device) -> Tensor:
        """Plain inference takes the device's short cuts. Anything else runs the pass as it is."""
        inferring = not (self.training or torch.is_grad_enabled() or torch.is_autocast_enabled(device.type))
        capturable = self.runner.capturable and self.decision_head.capturable
        tiling = Tiling.best(device, self.training)

        def plan(batch: Batch, pasts: Mapping[int, Past]) -> tuple[Tensor, Any]:
            return flatten(plan_inputs(batch, self.runner.plan, self.runner.causal, tiling, pasts))

        if inferring and device.type == "cpu":
            inputs = unflatten(*plan(batch, self.state_cache.recall(self, batch)))
            with fast_products(self, max(len(pack.ids) for pack in inputs.packs)):
                return self._logits(inputs)
        if inferring and device.type == "cuda" and capturable and (rounded := round_up(batch, tiling)):
            return self._graphs.run(self, self._logits, *plan(rounded, {}), device)
        flat, outline = plan(batch, {})
        return self._logits(unflatten(flat.to(device, non_blocking=device.type == "cuda"), outline))

    def _logits(self, inputs: Inputs) -> Tensor:
        reads = inputs.reads
        hidden = torch.cat([self.runner.run(pack) for pack in inputs.packs]).to(reads.owners.device, torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):
            scores = self.decision_head(hidden, reads, backbone=self.backbone)
        logits = scores.new_full((len(reads.types), reads.width), -torch.inf)
        return logits.index_put((reads.owners, reads.slots), scores)

    @classmethod
    def from_backbone(
        cls,
        backbone: str | os.PathLike[str] | PreTrainedConfig,
        family: str = "branch",
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        dtype: torch.dtype | str = torch.float32,
        revision: str | None = None,
        **settings: Any,
    ) -> Self:
        """A model with a fresh head, on the CPU.

        Args:
            backbone: A Hub name or a folder, or a config for a backbone with random weights.
            family: "branch", "span", "marker" or "joint" to train; "entailment" or "readout" to use it as it is.
            tokenizer: By default, the backbone's own.
            settings: Arguments of `OpenJevConfig`, and `token`, `cache_dir` or `local_files_only` for the Hub.
        """
        hub = {key: settings.pop(key) for key in HUB_ARGUMENTS if key in settings}
        if unknown := sorted(settings.keys() - inspect.signature(OpenJevConfig.__init__).parameters.keys()):
            raise TypeError(f"from_backbone() got an unexpected keyword argument {unknown[0]!r}")
        if isinstance(backbone, PreTrainedConfig):
            text_config = copy.deepcopy(backbone)
        else:
            settings["base_checkpoint"] = base = _pin(backbone, revision, hub)
            source = {"revision": base["revision"], "trust_remote_code": False, **hub}
            text_config = AutoConfig.from_pretrained(backbone, **source)
            tokenizer = tokenizer or AutoTokenizer.from_pretrained(backbone, **source)
        backbone_class = family_named(family).backbone_class(text_config)
        if text_config.model_type == "qwen3_5" and backbone_class != VISION_LANGUAGE_MODEL:
            text_config = text_config.get_text_config()  # Its vision tower would never run.
        defaults: dict[str, Any] = {
            "backbone_class": backbone_class,
            "max_branch_tokens": _longest_input(text_config, tokenizer),
        }
        config = OpenJevConfig(text_config, family, **defaults | settings)
        if isinstance(backbone, PreTrainedConfig):
            module = getattr(transformers, config.backbone_class).from_config(text_config, dtype=dtype)
        else:
            module = load_backbone(config, dtype, **hub)
        config.text_config = module.config
        if prepare := family_named(family).prepare:
            prepare(config, module)
        model = cls(config, module)
        if tokenizer:
            model.tokenizer = tokenizer
        return model.eval()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
        """Load a whole or a thin checkpoint, with its tokenizer. Takes the usual arguments of Transformers."""
        name = pretrained_model_name_or_path
        hub: dict[str, Any] = {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs}
        place: dict[str, Any] = {key: kwargs[key] for key in (*hub, "revision", "subfolder") if key in kwargs}
        dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or "auto"
        adapter = dict(kwargs.pop("adapter_kwargs", None) or {})  # AutoModel's note that it was given a PEFT folder.
        adapter_path, adapter_name = adapter.pop("_adapter_model_path", None), kwargs.pop("adapter_name", None)
        if _holds(name, CONFIG_NAME, place) and _holds(name, ADAPTER_CONFIG_NAME, place):
            raise ValueError(f"{name} holds a model and an adapter, which may be merged into it already; separate them")
        revision = place.get("revision")
        if adapter_path and editions(name):
            revision = base_revision(
                name, Path(cached_file(adapter_path, ADAPTER_SAFE_WEIGHTS_NAME, **hub | adapter)).parent
            )
        edition = choose_edition(name, revision)
        config, files = kwargs.pop("config", None), place
        if edition and (earlier := editions(name)[edition]):
            config, files = None, place | {"subfolder": earlier}
        if config is None:
            if OpenJevConfig.get_config_dict(name, **place)[0].get("model_type") != OpenJevConfig.model_type:
                raise ValueError(f"{name} is no OpenJev checkpoint; use openjev.load, or from_backbone to train on it")
            config, kwargs = OpenJevConfig.from_pretrained(name, return_unused_kwargs=True, **kwargs | files)
            kwargs |= place
        kwargs["dtype"] = default_dtype(config, kwargs.get("device_map")) if dtype == "auto" else dtype
        wants_report = kwargs.get("output_loading_info", False)
        kwargs |= {"output_loading_info": True, "ignore_mismatched_sizes": True}  # `refuse_mismatch` names the tensors.

        if config.thin:
            delta = read_weights(cached_file(name, DELTA_NAME, **files))
            model, report = cls._from_delta(config, delta, hub, kwargs)
            model.set_origin(name, edition)
        else:
            with naming_damage(f"a weights file of {name}"):
                model, report = super().from_pretrained(name, config=config, **kwargs)
        refuse_mismatch(name, report)
        if _holds(name, "tokenizer.json", place):
            model.tokenizer = OpenJevTokenizer.from_pretrained(name, **place)
        if adapter_path:
            model.load_adapter(adapter_path, adapter_name, adapter_kwargs=hub | adapter)
        return (model, report) if wants_report else model

    @classmethod
    def _from_delta(
        cls, config: OpenJevConfig, delta: Weights, hub: dict[str, Any], kwargs: dict[str, Any]
    ) -> tuple[Self, dict[str, Any]]:
        weights = apply_delta(load_backbone(config, kwargs["dtype"], **hub), delta)
        model, report = super().from_pretrained(None, config=config, state_dict=weights, **kwargs)
        model.config.thin, model.loaded_thin = False, True
        model._merged_factors = low_rank_part(delta)
        return model, report

    def set_origin(self, name: str | os.PathLike[str], edition: str | None = None) -> None:
        """Note where this model can be loaded from, which PEFT records as the base of any adapter."""
        self.name_or_path = self.config.name_or_path = str(name)
        self._edition = edition

    def load_adapter(self, peft_model_id: str | None = None, adapter_name: str | None = None, **kwargs: Any) -> Any:
        """Attach a PEFT adapter, with the head that was trained beside it, which Transformers 5.17 leaves out."""
        report = super().load_adapter(peft_model_id, adapter_name, **kwargs)
        if peft_model_id is not None:
            peft = import_module("peft")
            saved = peft.load_peft_weights(str(peft_model_id), "cpu", **kwargs.get("adapter_kwargs") or {})
            weights = {name.removeprefix("base_model.model."): tensor for name, tensor in saved.items()}
            peft.set_peft_model_state_dict(self, weights, adapter_name or "default")
        return report

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        *,
        thin: bool = False,
        dtype: torch.dtype | str | None = None,
        **kwargs: Any,
    ) -> None:
        """Save the weights, the tokenizer and the code, as a folder that needs only torch and Transformers.

        Args:
            thin: Save only what differs from the published backbone, which is then fetched when the folder is loaded.
            dtype: The precision to store, such as `torch.float16`. The model in memory is not changed.
        """
        if not is_main_process:
            return
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        config = copy.deepcopy(self.config)
        config.thin, config.dtype = thin, dtype or self.backbone.dtype
        config.architectures = [type(self).__name__]
        upload = {key: kwargs.pop(key) for key in UPLOAD_ARGUMENTS if key in kwargs}
        push = kwargs.pop("push_to_hub", False)
        only_adapter = self._hf_peft_config_loaded and not thin  # Transformers' own rule, after `load_adapter`
        if not only_adapter:
            check_destination(save_directory, config)
        if not (only_adapter or thin or dtype):
            refuse_rounding(save_directory, self.name_or_path, self.backbone.dtype)
        with staged(save_directory) as folder:
            if thin:
                delta = cast(make_delta(self, self._merged_factors), dtype)
                save_file({name: tensor.contiguous().clone() for name, tensor in delta.items()}, folder / DELTA_NAME)
            else:
                weights = kwargs.pop("state_dict", None) or (self.state_dict() if only_adapter else whole_weights(self))
                super().save_pretrained(folder, state_dict=cast(weights, dtype), **kwargs)
            if not only_adapter:
                custom_object_save(self, folder, config)
                config.save_pretrained(folder)
            if self.tokenizer:
                self.tokenizer.save_pretrained(folder)
            saved = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        if push:
            name, private = upload.pop("repo_id", Path(save_directory).resolve().name), upload.pop("private", None)
            repo_id = create_repo(name, private=private, token=upload.get("token"), exist_ok=True).repo_id
            upload_folder(repo_id=repo_id, folder_path=Path(save_directory), allow_patterns=saved, **upload)


def _holds(name: str | os.PathLike[str], file: str, place: dict[str, Any]) -> bool:
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(name, file, **lenient, **place) is not None


def _pin(name: str | os.PathLike[str], revision: str | None, hub: dict[str, Any]) -> dict[str, Any]:
    """Name a backbone so that the same files are found again: a folder by its full path, a repository by its commit."""
    if os.path.isdir(name):
        return {"name": os.path.realpath(name), "revision": None}
    snapshot = Path(cached_file(name, "config.json", revision=revision, **hub)).parent
    return {"name": str(name), "revision": snapshot.name}


def _longest_input(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", DEFAULT_BRANCH_TOKENS)
    rotary = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rotary.get("rope_type") == "longrope":  # One longer row would rescale all the others in its pass.
        positions = rotary.get("original_max_position_embeddings", positions)
    if "roberta" in config.model_type:
        positions -= config.pad_token_id + 1
    return min(positions, tokenizer.model_max_length if tokenizer else positions, DEFAULT_BRANCH_TOKENS)


OpenJevModel.register_for_auto_class()
