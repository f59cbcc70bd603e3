"""Finished work, kept on disk beside the output until the output is whole.

Each chunk of answers is a file named by a hash of all that they depend on: the model, the settings and the chunk's
requests. So a file that exists is right, whoever wrote it and when, and work for anything else is never found.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash

from .. import __version__
from ..data.files import write_text
from ..questions_openjev import Request


class Progress:
    def __init__(self, output: Path, model: Any, settings: Any) -> None:
        self.folder = output.with_name(f"{output.name}.openjev-partial")
        self.basis = repr((__version__, _fingerprint(model), settings))

    def file_for(self, requests: Iterable[Request]) -> Path:
        digest, questions, spelled = xxhash.xxh3_128(self.basis.encode()), None, b""
        for request in requests:
            if request.questions is not questions:  # A table's rows share theirs, which may be long.
                questions, spelled = request.questions, repr(request.questions).encode()
            digest.update(repr((request.state, request.images)).encode() + spelled)
        return self.folder / f"{digest.hexdigest()}.json"

    def save(self, file: Path, answers: Sequence[Any]) -> None:
        with write_text(file) as opened:
            opened.write(json.dumps(answers))

    def answers(self, files: Iterable[Path]) -> Iterator[Any]:
        for file in files:
            if not file.exists():
                raise FileNotFoundError(
                    f"another process's answers are not in {self.folder}; "
                    "all processes need the same input, model and kind of device, and one folder for the output"
                )
            yield from json.loads(file.read_text())

    def clear(self) -> None:
        shutil.rmtree(self.folder)


def _fingerprint(model: Any) -> str:
    """By content, since a folder keeps its name when the model in it is trained or calibrated again."""
    import torch

    vocabulary = sorted(model.tokenizer.get_vocab().items())
    digest = xxhash.xxh3_128(repr((model.config.to_json_string(), vocabulary)).encode())
    for name, tensor in model.state_dict().items():
        digest.update(f"{name} {tensor.dtype}".encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
