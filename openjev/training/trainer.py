"""`DecisionTrainer`: Transformers' Trainer on the packed path, with an objective that can be swapped."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import gather_object
from peft import PeftConfig, PeftModel
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import EvalPrediction, Trainer, set_seed
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from ..calibration_openjev import without_fits
from ..data import Example, read_examples
from ..data.store import Mapped
from ..deciding_openjev import Logits
from ..packing_openjev import Batch, Reading, pack
from ..questions_openjev import QUESTION_TYPES
from .arguments import DecisionTrainingArguments
from .augmentation import Asked, Augmentation, confusions_in
from .collator import DecisionCollator, padded
from .losses import Decisions, LogLoss, Loss
from .objectives import parse_loss
from .parameters import HEAD, configure_sharding, make_trainable, save_standalone
from .progress import Progress, last_checkpoint
from .rows import OptionValues

CPU_TOKEN_BUDGET, GPU_TOKEN_BUDGET = 1536, 16384


@dataclass(frozen=True, slots=True)
class Row:
    index: int
    example: Example


@dataclass(frozen=True, slots=True)
class Pass:
    """The questions of one call of the model."""

    batch: Batch
    asked: list[Asked]


def numbered(data: Any) -> Sequence[Row]:
    examples = read_examples(data)
    return Mapped(lambda index: Row(index, examples[index]), range(len(examples)))


class DecisionTrainer(Trainer):
    """Trains any family of decision model. An update is the weighted mean over the questions of its whole batch.

    Args:
        train_dataset, eval_dataset: Examples, or anything that `read_examples` reads.
        loss: A `Loss`, in place of `args.loss`.
        peft_config: An adapter to train, in place of `args.lora_rank`. The head is trained and saved with it.
        kwargs: The other arguments of `Trainer`, apart from `data_collator` and `model_init`.

    Attributes:
        objective, augmentation, reference: What each step uses, which a callback may replace. A callback that has
            `on_setup(trainer)` is handed the trainer as `train` starts.
    """

    lr_scheduler: Any

    def __init__(
        self,
        model: Any,
        args: DecisionTrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *,
        loss: Loss | None = None,
        peft_config: PeftConfig | None = None,
        **kwargs: Any,
    ) -> None:
        args = args or DecisionTrainingArguments()
        if not isinstance(args, DecisionTrainingArguments):
            raise TypeError(f"args must be DecisionTrainingArguments, not {type(args).__name__}")
        self.examples = None if train_dataset is None else read_examples(train_dataset)
        if isinstance(eval_dataset, Mapping):
            eval_dataset = {name: read_examples(rows) for name, rows in eval_dataset.items()}
        elif eval_dataset is not None:  # Read now, so that a bad row stops the run before it starts.
            eval_dataset = read_examples(eval_dataset)
        set_seed(args.seed)  # Adapters start from random weights.
        model = make_trainable(model, args, peft_config)
        # The loader only gathers rows. They are augmented at their own step, so that a resumed run does the same.
        super().__init__(model, args, data_collator=list, eval_dataset=eval_dataset, **kwargs)
        self.model_accepts_loss_kwargs = True  # Tells Trainer that `compute_loss` scales for accumulation itself.
        self.loss = self.objective = loss or parse_loss(args.loss)
        self.collator = DecisionCollator(model, args.truncate)
        self.augmentation = Augmentation()
        self.reference: OptionValues | None = None
        self.resumed_from: str | None = None
        self.progress = Progress()
        if self.is_fsdp_enabled:
            configure_sharding(model, self.accelerator.state.fsdp_plugin)

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        if self.examples is None:
            raise ValueError("there is nothing to train on; pass train_dataset")
        args = self.args
        if resume_from_checkpoint is True and not (resume_from_checkpoint := last_checkpoint(args.output_dir)):
            raise ValueError(f"{args.output_dir} holds no checkpoint to resume from")
        self.resumed_from = str(resume_from_checkpoint) if resume_from_checkpoint else None

        self.pop_callback(Progress)
        self.progress = Progress()
        self.add_callback(self.progress)
        shuffle = self.collator.layout.order_matters if args.shuffle_options is None else args.shuffle_options
        self.augmentation = Augmentation(shuffle, args.max_options, args.none_of_the_above, self.progress.confusions)
        self.train_dataset = self.examples
        for callback in self.callback_handler.callbacks:
            if hasattr(callback, "on_setup"):
                callback.on_setup(self)
        self.model.config.calibration = without_fits(self.model.config.calibration)
        result = super().train(self.resumed_from, **kwargs)
        self.model.eval()  # so that threads can share it: each `decide` would otherwise switch dropout off and on
        return result

    @property
    def steps_done(self) -> float:
        """How far along its schedule the run is, which a time budget may put ahead of the steps really taken."""
        return max(self.state.global_step, self.progress.time_used(self.args) * self.state.max_steps)

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> DataLoader:
        return super()._get_dataloader(numbered(dataset), *args, **kwargs)

    def _get_eval_sampler(self, eval_dataset: Any) -> None:
        """Rows are scored in order, however training samples them."""

    def get_batch_samples(self, epoch_iterator: Iterator[list[Row]], num_batches: int, device: Any) -> Any:
        """The passes of each batch of one update, and the weight of all its questions in all processes."""
        batches = [rows for _, rows in zip(range(num_batches), epoch_iterator, strict=False)]
        weight = sum(row.example.weight * len(row.example.targets) for rows in batches for row in rows)
        total = self.accelerator.reduce(torch.tensor(float(weight), device=device), "sum")
        return [{"passes": list(self.passes(rows, self.augmentation))} for rows in batches], total.clamp(min=1e-30)

    def passes(self, rows: Iterable[Row], augmentation: Augmentation) -> Iterator[Pass]:
        asked: list[Asked] = []
        readings: list[Reading] = []
        for row in rows:
            rng = random.Random(f"{self.args.seed} {self.state.global_step} {row.index}")
            questions, places = self.collator.visit(row.example, row.index, augmentation, rng)
            asked += questions
            readings += places
        budget = self.args.token_budget or (CPU_TOKEN_BUDGET if self.args.device.type == "cpu" else GPU_TOKEN_BUDGET)
        # Processes that share shards must all run the same number of passes.
        for batch in [Batch.of(readings)] if self.is_fsdp_enabled else pack(readings, budget):
            yield Pass(batch, asked[: len(batch.readings)])
            del asked[: len(batch.readings)]

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        *early, last = ({"pass": item} for item in inputs["passes"])
        losses = []
        for item in early:
            with self.accelerator.no_sync(model):
                losses.append(super().training_step(model, item, num_items_in_batch))
        return sum(losses, super().training_step(model, last, num_items_in_batch))

    def compute_loss(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None, **kwargs: Any) -> Tensor:
        batch, asked = inputs["pass"].batch, inputs["pass"].asked
        logits = model(batch=batch).logits
        if self.augmentation.max_options:
            for item, row in zip(asked, logits.tolist(), strict=True):
                self.progress.seen += confusions_in(item, row)
            logits = logits - padded((item.chances for item in asked), 1.0, logits.shape[1]).to(logits).log()
        losses = self.objective(logits, self.decisions(asked, logits))
        weights = torch.tensor([item.example.weight for item in asked]).to(losses)
        # DDP and FSDP average the gradients of the processes, where their sum is wanted.
        return (losses * weights).sum() * self.accelerator.num_processes / num_items_in_batch

    def decisions(self, asked: Sequence[Asked], logits: Tensor) -> Decisions:
        width = logits.shape[1]
        targets = padded((item.target for item in asked), 0.0, width).to(logits)
        if smoothing := self.args.label_smoothing_factor:
            shares = padded(([1 / chance for chance in item.chances] for item in asked), 0.0, width).to(logits)
            targets = targets.lerp(shares / shares.sum(dim=1, keepdim=True), smoothing)
        ordered = torch.tensor([item.question.type == "score" for item in asked], device=logits.device)
        decisions = Decisions(targets, ordered, asked=asked, progress=self.steps_done / self.state.max_steps)
        if self.reference is None:
            return decisions
        rows = []
        for item in asked:
            values = self.reference.of(item.example, item.row, item.number)
            rows.append([values[source] for source in item.sources if source is not None])
        return replace(decisions, reference=padded(rows, -torch.inf, width).to(logits))

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        fresh = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if fresh and (rate := self.args.head_learning_rate) is not None:
            head = set(getattr(self.model, HEAD).parameters())
            for group in list(optimizer.param_groups):
                moved = [parameter for parameter in group["params"] if parameter in head]
                group["params"] = [parameter for parameter in group["params"] if parameter not in head]
                optimizer.add_param_group(group | {"params": moved, "lr": rate})
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """The stock schedule, except that no step has a rate of zero and that it keeps up with the time budget."""
        fresh = self.lr_scheduler is None
        stock = super().create_scheduler(num_training_steps, optimizer)
        if fresh and isinstance(stock, torch.optim.lr_scheduler.LambdaLR):
            schedule: Callable[..., float] = stock.lr_lambdas[0]
            warmup = self.args.get_warmup_steps(num_training_steps)

            def factor(step: float) -> float:
                step = max(step, self.progress.time_used(self.args) * num_training_steps)
                return schedule(min(step + 1, math.nextafter(warmup, 0)) if step < warmup else step)

            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(stock.optimizer, factor)
        return self.lr_scheduler

    def score(self, dataloader: DataLoader) -> Iterator[Logits]:
        """Each row's logits over all its options, in order. The processes share the work, and each gets it all."""
        self.model.eval()
        done, size = 0, len(dataloader.dataset)  # type: ignore[arg-type]
        for rows in dataloader:
            with torch.no_grad(), self.accelerator.autocast():
                outputs = [self.model(batch=item.batch).logits for item in self.passes(rows, Augmentation())]
            flat = (question for output in outputs for question in output.tolist())
            gathered = gather_object([[next(flat)[: len(target)] for target in row.example.targets] for row in rows])
            yield from gathered[: size - done]  # The last batch is filled up with repeats.
            done += len(gathered)
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)

    def evaluation_loop(
        self, dataloader: DataLoader, description: str, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        """Predictions are by question. The loss is the cross-entropy, so that it compares across objectives."""
        self.callback_handler.eval_dataloader = dataloader
        rows: Any = dataloader.dataset
        logits = padded((question for row in self.score(dataloader) for question in row), -torch.inf)
        asked = [item for row in rows for item in Asked.all_of(row.example, row.index)]
        targets = padded((item.target for item in asked), 0.0)
        types = torch.tensor([QUESTION_TYPES.index(item.question.type) for item in asked])
        weights = torch.tensor([item.example.weight for item in asked])

        prediction = EvalPrediction(logits.numpy(), (targets.numpy(), types.numpy()))
        metrics: Mapping[str, Any] = self.compute_metrics(prediction) if self.compute_metrics else {}
        loss = (LogLoss()(logits, Decisions(targets)) * weights).sum() / weights.sum()
        named = {f"{metric_key_prefix}_{name}": value for name, value in {**metrics, "loss": loss}.items()}
        return EvalLoopOutput(prediction.predictions, prediction.label_ids, denumpify_detensorize(named), len(rows))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As in `Trainer`. An adapter is saved with its model if that has no name to record, or a new calibration."""
        calibrated = self.model.config.calibration != without_fits(self.model.config.calibration)
        adapted = isinstance(self.model, PeftModel)
        standalone = adapted and (calibrated or not self.model.active_peft_config.base_model_name_or_path)
        checkpoint = _internal_call and output_dir is not None
        if checkpoint or not standalone or self.is_fsdp_enabled:
            return super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            save_standalone(self.model, output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
