"""Typed decision models: a state and questions in, calibrated probabilities out, from one forward pass."""

from importlib import import_module
from typing import Any

__version__ = "0.3.1"

# Names are imported on first use, so that `import openjev` and `openjev --help` do not wait for torch.
_EXPORTS = {
    "Choice": "questions_openjev",
    "DecisionPipeline": "pipeline_openjev",
    "Noul": "questions_openjev",
    "OpenJevConfig": "configuration_openjev",
    "OpenJevModel": "modeling_openjev",
    "OpenJevTokenizer": "tokenization_openjev",
    "RequestError": "questions_openjev",
    "Score": "questions_openjev",
    "load": "loading",
    "read_examples": "data",
    "calibrate": "evaluation",
    "check": "evaluation",
    "evaluate": "evaluation",
    "DecisionCollator": "training",
    "DecisionTrainer": "training",
    "DecisionTrainingArguments": "training",
    "ReinforceCallback": "training",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'openjev' has no attribute {name!r}")
    return getattr(import_module(f".{_EXPORTS[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
