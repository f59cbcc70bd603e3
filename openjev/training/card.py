"""The model card of a trained model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from huggingface_hub import ModelCardData

from ..data.examples import Example
from .arguments import DecisionTrainingArguments
from .parameters import upper_layers


def describe_update(model: Any, args: DecisionTrainingArguments) -> str:
    count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if args.head_only:
        return f"the head only ({count:,} parameters)"
    upper, layers = len(upper_layers(model, args.frozen_layers)), len(upper_layers(model, 0))
    part = f"the top {upper} of the backbone's {layers} layers" if args.frozen_layers else "the whole backbone"
    adapters = f"rank-{args.lora_rank} LoRA on " if args.lora_rank else ""
    return f"the head and {adapters}{part} ({count:,} parameters)"


def describe_targets(examples: Sequence[Example], teacher: str | None, unlabelled: bool) -> str:
    if teacher:
        held_out = "its answers too" if unlabelled else "the data's own labels"
        return f"The distributions of the model {_code(teacher)}. Calibration and the results go by {held_out}."
    total = sum(len(example.targets) for example in examples)
    soft = sum(max(target) < 1 for example in examples for target in example.targets)
    if soft:
        return (
            f"{soft:,} of {total:,} questions give a distribution and the rest one label, "
            "so a probability estimates the share that the data's source would give that option."
        )
    return "One label for each question, so a probability estimates how often such a row gets that label."


def _code(text: Any) -> str:
    """A name from the user, as text that Markdown leaves alone."""
    return "`" + " ".join(str(text).replace("`", "'").split()) + "`"


def _checkpoint(source: Mapping[str, Any]) -> str:
    name = _code(source["name"])
    return f"{name} at revision {_code(source['revision'])}" if source["revision"] else name


def model_card(results: Mapping[str, Any]) -> str:
    backbone, rows = results["backbone"], results["rows"]
    published = backbone["name"] if backbone and backbone["revision"] else None
    metadata = ModelCardData(library_name="transformers", base_model=published, tags=["openjev", "decision"])
    apart = f"by the column {_code(results['split_by'])}" if results["split_by"] else "by state"
    calibration = f"fitted on {rows['calibration']:,} rows never trained on" if rows["calibration"] else "none"
    facts = {
        "Started from": _checkpoint(results["start"]),
        "Backbone": _checkpoint(backbone) if backbone else "that of the starting model",
        "Updated": results["updated"],
        "Data": f"{_code(results['data'])}, split {apart}: " + ", ".join(f"{n} {k:,}" for n, k in rows.items() if k),
        "Targets": results["targets"],
        "Calibration": calibration,
        "Seed": f"{results['seed']}, and {results['split_seed']} for the split",
    }
    lines = [
        f"---\n{metadata.to_yaml()}\n---\n",
        f"# An OpenJev decision model ({results['family']} family)\n",
        "Give it a state and typed questions, and it returns a probability for each option.\n",
        "```python\nfrom transformers import AutoModel\n",
        'model = AutoModel.from_pretrained("THIS_FOLDER_OR_REPOSITORY", trust_remote_code=True)',
        'model.decide("Some text.", [{"type": "choice", "instructions": "Which?", "options": ["a", "b"]}])\n```\n',
        "## Training\n",
        *(f"- **{name}:** {fact}" for name, fact in facts.items()),
        "\n| stage | loss | rows | steps | batch | learning rate |\n|---|---|---|---|---|---|",
        *(
            "| {name} | `{loss}` | {rows:,} | {steps:,} | {batch:,} | {learning_rate:g} |".format(**stage)
            for stage in results["stages"]
        ),
        "\n## Results\n",
    ]
    if not rows["test"]:
        return "\n".join([*lines, "No rows were held out for a test.\n"])
    lines += [
        f"On {rows['test']:,} rows used neither to train nor to calibrate. Other kinds of data may fare worse.\n",
        "| metric | before | after |\n|---|---|---|",
    ]
    for name in results["after"]:
        values = (results[moment][name] for moment in ("before", "after"))
        lines.append(f"| {name} | " + " | ".join("" if value is None else f"{value:.3f}" for value in values) + " |")
    return "\n".join(lines) + "\n"
