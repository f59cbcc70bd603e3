"""Putting a trained model on the Hub."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import HfApi


def claim_repository(name: str, private: bool, overwrite: bool) -> str:
    """Make sure before training that the Hub repository can be written, and holds no model. Returns its full name."""
    api = HfApi()
    name = api.create_repo(name, private=private, exist_ok=True).repo_id
    if not overwrite and set(api.list_repo_files(name)) - {".gitattributes"}:
        raise FileExistsError(f"{name} on the Hub is not empty; name another repository, or pass --overwrite")
    return name


def push(output: Path, name: str) -> None:
    """Upload the model alone, whatever else its folder holds, in place of any earlier one."""
    files = ["*_openjev.py", "jev_infer.py", "*config.json", "tokenizer.json", "*.jinja", "README.md", "training.json"]
    weights = ["delta.safetensors", "model*.safetensors*"]
    HfApi().upload_folder(
        repo_id=name,
        folder_path=output,
        allow_patterns=files + weights,
        ignore_patterns=["*/*"],
        delete_patterns=[*weights, "adapter_*"],
        commit_message="Train a decision model",
    )
