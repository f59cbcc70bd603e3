"""The slow, plain way to a model's logits: one row per branch, on the stock Transformers module."""

import copy

import torch
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position


def stock_copy(model):
    """A copy of the model whose backbone is made of Transformers' own classes, with eager attention."""
    model = copy.deepcopy(model)
    for module in model.backbone.modules():
        if type(module).__module__.endswith("_openjev"):
            module.__class__ = type(module).__base__
    model.backbone.set_attn_implementation("eager")
    return model


def run_branch(backbone, span, causal):
    """The hidden states of a span, from a row that holds its segment and that segment's ancestors alone."""
    path = [span.segment]
    while path[0].parent:
        path.insert(0, path[0].parent)
    ids, types, positions, depths, lanes = [], [], [], [], []
    for depth, segment in enumerate(path):
        positions += segment.positions or range(len(ids), len(ids) + len(segment.ids))
        types += segment.types or [0] * len(segment.ids)
        depths += [depth] * len(segment.ids)
        lanes += segment.lanes or [0] * len(segment.ids)
        ids += segment.ids
    ids, types, positions, depths = (torch.tensor(x, device=backbone.device) for x in (ids, types, positions, depths))
    base = backbone.base_model
    if causal:
        hidden = base(ids[None]).last_hidden_state
    else:
        near = torch.tensor([[a == b or not a * b for b in lanes] for a in lanes], device=backbone.device)
        hidden = run_encoder(base, ids[None], types[None], positions[None], near & (depths[:, None] >= depths[None]))
    return hidden[0, len(ids) - len(span.segment.ids) :][span.start : span.stop]


def run_encoder(base, ids, types, positions, sees):
    def additive(mask):
        return torch.where(mask, 0.0, torch.finfo(torch.float32).min)[None, None]

    config, distances = base.config, positions.T - positions
    if config.model_type == "deberta-v2":
        buckets = make_log_bucket_position(distances, config.position_buckets, base.encoder.max_relative_positions)
        embedded = base.embeddings(ids, types, positions)
        return base.encoder(embedded, sees[None], relative_pos=buckets.long()[None]).last_hidden_state
    if config.model_type == "modernbert":
        near = distances.abs() <= config.local_attention // 2
        masks = {"full_attention": additive(sees), "sliding_attention": additive(sees & near)}
        return base(ids, attention_mask=masks, position_ids=positions).last_hidden_state
    if "roberta" in config.model_type:
        positions, types = positions + config.pad_token_id + 1, torch.zeros_like(types)
    return base(ids, attention_mask=additive(sees), token_type_ids=types, position_ids=positions).last_hidden_state


def classify(backbone, pooled):
    """The stock classifier's logits, when its encoder is made to return `pooled` for a row of one token."""

    def substitute(module, inputs, output):
        output["last_hidden_state"] = pooled[:, None]
        if "pooler_output" in output:
            output["pooler_output"] = module.pooler(pooled[:, None])
        return output

    with backbone.base_model.register_forward_hook(substitute):
        return backbone(torch.full((len(pooled), 1), 9, device=pooled.device)).logits


def branch_logits(model, reading):
    """One question's logits under the Option Set Interactor, with torch's own multi-head attention."""
    head, backbone = model.decision_head, model.backbone
    zero = torch.zeros(model.config.hidden_size, device=backbone.device)
    u, *v = (
        run_branch(backbone, span, model.runner.causal).mean(0) if span else zero
        for span in (reading.question, *reading.options)
    )
    q = head.question_projection(u)
    x = head.option_projection(torch.stack(v)) + q
    for block in head.interactor["blocks"]:
        normed = block.attention_norm(x)
        x = x + block.attention(normed, normed, normed)[0]
        x = x + block.ffn(block.ffn_norm(x))
    logits = head.option_compatibility(x) @ head.question_compatibility(q) / len(q) ** 0.5
    if head.prior:
        entailed = classify(backbone, torch.stack(v)).softmax(1)[:, 1]
        logits = logits + entailed.logit() * torch.tensor([bool(span) for span in reading.options], device=x.device)
    return logits
