"""Run a decision model with only torch and Transformers installed.

    from jev_infer import OpenJev

    model = OpenJev.from_pretrained("path/to/model")
    model.decide("My card never came.", {"late": {"type": "noul", "instructions": "A delivery is late."}})

As a script it answers a request with the model in its own folder: `python jev_infer.py request.json`.
"""

from __future__ import annotations

import argparse
import json
import os
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel


class OpenJev:
    """A loaded model on the best device. `decide`, `decide_batch` and `systemone` are those of `OpenJevModel`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.decide = model.decide
        self.decide_batch = model.decide_batch
        self.systemone = model.systemone

    @classmethod
    def from_pretrained(cls, name_or_folder: str | os.PathLike[str], device: Any = None, **kwargs: Any) -> OpenJev:
        """Load a checkpoint **and run the code in it**. Keywords go to `AutoModel.from_pretrained`."""
        device = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if device.type != "cpu" and not kwargs.keys() & {"dtype", "device_map"}:
            # Casting a loaded model would round its rotary frequencies too.
            kwargs["dtype"] = AutoConfig.from_pretrained(name_or_folder, trust_remote_code=True, **kwargs).gpu_dtype
        model = AutoModel.from_pretrained(name_or_folder, trust_remote_code=True, **kwargs)
        return cls(model if "device_map" in kwargs else model.to(device))


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a request in Jev's format.")
    parser.add_argument("request", type=Path, help="a JSON file with 'state' and 'questions'")
    parser.add_argument("--model", default=Path(__file__).absolute().parent, help="a folder or a Hub name")
    arguments = parser.parse_args()
    text, model = arguments.request.read_bytes(), OpenJev.from_pretrained(arguments.model).model
    questions = import_module("..questions_openjev", type(model).__module__)  # from the code that came with the model
    print(json.dumps(model.systemone(questions.parse_json(text)), indent=2))


if __name__ == "__main__":
    main()
