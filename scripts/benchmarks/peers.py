"""Other ways to answer the same requests, each set up as favourably as its own interface allows."""

from __future__ import annotations

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, pipeline

from openjev import OpenJevModel
from openjev.packing_openjev import Reading
from openjev.questions_openjev import parse_request, render

from .models import NLI
from .workloads import Requests

Runtime: TypeAlias = Callable[[Requests], Any]

FORKED_OPTIONS = 8
ROW_BATCH_TOKENS = 32768


def stock_backbone(model: OpenJevModel) -> Any:
    """The model's backbone as Transformers builds it, on the same weights."""
    with torch.device("meta"):
        stock = type(model.backbone)._from_config(copy.deepcopy(model.backbone.config), attn_implementation=None)
    stock.load_state_dict(model.backbone.state_dict(), assign=True)
    for name, buffer in model.backbone.named_buffers():
        owner, _, leaf = name.rpartition(".")
        setattr(stock.get_submodule(owner), leaf, buffer)
    return stock.eval()


def zero_shot(entailment: OpenJevModel) -> Runtime:
    """Transformers' zero-shot pipeline: one call for each request, its hypotheses in one batch."""
    tokenizer = AutoTokenizer.from_pretrained(NLI, model_max_length=8192)
    classify = pipeline(
        "zero-shot-classification", stock_backbone(entailment), tokenizer=tokenizer, device=entailment.device
    )
    layout: Any = entailment.layout

    def run(requests: Requests) -> None:
        for request in map(parse_request, requests):
            hypotheses = [text for question in request.questions for text in layout.hypotheses(question) if text]
            state = render(request.state)
            size = len(hypotheses) if len(state) < 5000 else 4  # Long rows would not fit in memory all together.
            classify(state, hypotheses, hypothesis_template="{}", multi_label=True, batch_size=size)

    return run


def laya_package(folder: Path, device: torch.device, onnx: bool = False) -> Runtime:
    """The `laya` package, with its defaults or on ONNX Runtime. It batches the states that share their questions."""
    import laya

    agent: Any = laya.load(str(folder), device=str(device))
    if onnx:
        _export_onnx(agent.model, folder / "laya.onnx")
        agent = laya.load(str(folder), backend="onnx", onnx_path=str(folder / "laya.onnx"))

    def run(requests: Requests) -> None:
        states = defaultdict(list)
        for request in requests:
            states[json.dumps(request["questions"])].append(request["state"])
        for questions, group in states.items():
            agent.predict_batch(group, json.loads(questions), batch_size=64)

    return run


def _export_onnx(model: torch.nn.Module, path: Path) -> None:
    """The package runs an ONNX file, and leaves making one to its user."""
    inputs = {
        "input_ids": torch.arange(600).view(2, 300),
        "attention_mask": torch.ones(2, 300, dtype=torch.long).tril(290),
        "marker_pos": torch.arange(6).view(2, 3),
        "marker_mask": torch.ones(2, 3, dtype=torch.bool),
        "qtype": torch.arange(2),
    }
    shapes = {name: dict.fromkeys(range(tensor.dim()), torch.export.Dim.DYNAMIC) for name, tensor in inputs.items()}
    torch.onnx.export(model, (), path, kwargs=inputs, output_names=["logits", "act_logits"], dynamic_shapes=shapes)


def _readings(model: OpenJevModel, request: dict[str, Any]) -> Sequence[Reading]:
    return model.encode(parse_request(request)).readings


def _padded(rows: Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    """Padding on the right needs no mask in a causal model."""
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


def row_per_option(model: OpenJevModel) -> Runtime:
    """The stock backbone on state + question + option for each option, in large batches. The head is left out."""
    stock = stock_backbone(model)

    @torch.no_grad()
    def run(requests: Requests) -> None:
        leaves: list[Any] = [s.segment for request in requests for r in _readings(model, request) for s in r.spans[1:]]
        rows = sorted(([*leaf.parent.parent.ids, *leaf.parent.ids, *leaf.ids] for leaf in leaves), key=len)
        while rows:
            count = max(1, ROW_BATCH_TOKENS // len(rows[-1]))
            stock(_padded(rows[-count:], model.device), use_cache=False).last_hidden_state[:, -1].tolist()
            del rows[-count:]

    return run


def forked_cache(model: OpenJevModel) -> Runtime:
    """The stock backbone and its cache: the state, then each question, then options eight at a time. No head."""
    stock = stock_backbone(model)

    def extend(cache: Any, rows: Sequence[Sequence[int]]) -> Any:
        if cache is not None:
            cache = copy.deepcopy(cache)
            cache.reorder_cache(torch.zeros(len(rows), dtype=torch.long, device=model.device))
        return stock(_padded(rows, model.device), past_key_values=cache, use_cache=True)

    @torch.no_grad()
    def run(requests: Requests) -> None:
        for request in requests:
            branches: list[Any] = [[span.segment for span in reading.spans] for reading in _readings(model, request)]
            _, state = extend(None, [branches[0][0].parent.ids]).to_tuple()
            for stem, *leaves in branches:
                _, question = extend(state, [stem.ids]).to_tuple()
                for low in range(0, len(leaves), FORKED_OPTIONS):
                    output = extend(question, [leaf.ids for leaf in leaves[low : low + FORKED_OPTIONS]])
            output.last_hidden_state[:, -1].tolist()

    return run
