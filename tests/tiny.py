"""Tiny random models and requests, built offline."""

import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from openjev import OpenJevModel

STATE = "My card was charged twice for one order, and nobody has answered my mail since Monday."
QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team should handle this?",
        "criteria": {"billing": "Charges and refunds", "shipping": None, "tech_support": {"covers": ["app", "site"]}},
    },
    "anger": {
        "type": "score",
        "instructions": "How angry is the customer?",
        "criteria": ["calm", "annoyed", "furious"],
    },
    "refund": {"type": "noul", "instructions": "The customer wants money back."},
    "urgent": {"type": "noul", "instructions": "Is it urgent?", "criteria": {"true": "Act today", "false": "Can wait"}},
}
REQUEST = {"state": STATE, "questions": QUESTIONS}

SIZES = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,  # Large enough that every token of the context moves the answer.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DEBERTA = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 16,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
    "type_vocab_size": 0,
    "pooler_hidden_size": 32,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
BACKBONES = {
    "bert": {},
    "deberta-v2": DEBERTA,
    "distilbert": {"hidden_dim": 48},
    "gpt2": {},
    "llama": {"num_key_value_heads": 2},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 7},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    "qwen2": {"num_key_value_heads": 2, **SLIDING},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 8, **SLIDING},
    "qwen3_5_text": {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 6,
        "rms_norm_eps": 1e-3,  # At the usual 1e-6, heads this narrow make the stock kernels differ from each other.
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    },
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
}
NLI_LABELS = {"id2label": {0: "contradiction", 1: "entailment", 2: "neutral"}}
HEAD = {"set_dim": 16, "set_layers": 2, "set_heads": 2, "ffn_dim": 24}


@functools.cache
def tokenizer():
    """A byte-level BPE with BERT's template and a chat model's control tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    specials = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=480, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([str(REQUEST), "<STATE> <QUESTION> <OPTION> <NAME> <CRITERIA>"], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="[PAD]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        mask_token="[MASK]",
        eos_token="<|im_end|>",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def backbone_config(model_type, nli=False, **overrides):
    return AutoConfig.for_model(model_type, **SIZES | BACKBONES[model_type] | (NLI_LABELS if nli else {}) | overrides)


def model(backbone="llama", family="branch", nli=False, seed=0, **settings):
    """A random model in evaluation mode. `backbone` is a key of BACKBONES, a config, or a folder from `publish`."""
    torch.manual_seed(seed)
    if isinstance(backbone, str):
        backbone = backbone_config(backbone, nli or family == "entailment")
    if family == "branch":
        settings.setdefault("head", HEAD)
    result = OpenJevModel.from_backbone(backbone, family, tokenizer=tokenizer(), **settings)
    for name, parameter in result.decision_head.named_parameters():
        if "compatibility" in name:  # A fresh head scores every option alike, which would hide mistakes.
            torch.nn.init.normal_(parameter, std=0.2)
    for name, parameter in result.backbone.named_parameters():
        if name.endswith("A_log"):  # A recurrent state that forgets within a token or two would hide them as well.
            torch.nn.init.uniform_(parameter, -6, -1)
    return result


def publish(folder, model_type="deberta-v2", nli=False):
    """Save a random backbone as a Hub repository would hold it, and return the folder."""
    model(model_type, nli=nli).backbone.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def probabilities(answers):
    """All the probabilities of what `decide` returned, as one list."""
    answers = answers.values() if isinstance(answers, dict) else answers
    return [p for a in answers for p in ([a["noul"]] if a["type"] == "noul" else a["probabilities"].values())]
