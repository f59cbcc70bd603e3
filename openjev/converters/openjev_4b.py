"""`shenjunhao/OpenJev-4B`: the branch family on Qwen3.5."""

from __future__ import annotations

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from transformers import AutoTokenizer

from ..checkpoints_openjev import read_weights
from ..configuration_openjev import OpenJevConfig
from .release import Release, Source

SETTINGS = "openjev_config.json"
HEAD_SETTINGS = ("set_dim", "set_layers", "set_heads", "ffn_dim", "dropout")


def read(source: Source) -> Release:
    check_manifest(source)
    settings = source.json(SETTINGS)
    settings.expect("backend_id", "qwen35")
    settings.expect("adapter_api_version", 1)
    serializer = settings["serializer"]
    serializer.expect("version", 1)
    config = OpenJevConfig(
        source.config("backbone/config.json"),
        "branch",
        layout={
            "add_bos_token": serializer.expect("add_bos_token", False, True),
            "max_decision_tokens": serializer.positive("max_decision_tokens", 65536),
        },
        head={key: settings["head"][key] for key in HEAD_SETTINGS if key in settings["head"]},
        max_branch_tokens=serializer.positive("max_branch_length", 8192),
        gpu_dtype="bfloat16",
        calibration={"temperatures": {"default": source.json("calibration.json").positive("temperature")}},
    )
    # This format is defined by the tokenizer class that the folder names, and not by tokenizer.json alone.
    source.path("tokenizer/tokenizer_config.json")
    tokenizer = AutoTokenizer.from_pretrained(source.path("tokenizer/tokenizer.json").parent, trust_remote_code=False)
    head = read_weights(source.path("decision_head.safetensors"))
    return Release(config, tokenizer, source.weights("backbone/"), head)


def check_manifest(source: Source) -> None:
    """`COMPLETE` vouches for the manifest, and the manifest for the size and the hash of each other file."""
    if source.path("COMPLETE").read_bytes().strip() != _sha256(source.path("manifest.json")).encode():
        raise ValueError(f"manifest.json of {source} does not have the hash in COMPLETE; download or copy both again")
    manifest = source.json("manifest.json")
    manifest.expect("artifact_format_version", 1)

    def check(file: str) -> None:
        path, entry = source.path(file), manifest["files"][file]
        if (size := path.stat().st_size) != entry["bytes"]:
            fault = f"it has {size:,} bytes and the manifest says {entry['bytes']:,}"
        elif _sha256(path) != entry["sha256"]:
            fault = "its hash is not the one in the manifest"
        else:
            return
        raise ValueError(f"{path} is damaged ({fault}); download or copy it again")

    for file in manifest["files"]:  # Downloads stay in this thread, where Ctrl-C stops them.
        source.path(file)
    with ThreadPoolExecutor() as pool:
        list(pool.map(check, manifest["files"]))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
