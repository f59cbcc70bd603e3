"""The tiny checkpoints in each released format, and what that format's own runtime answered."""

import json
import shutil
from pathlib import Path

import openjev

GOLDENS = Path(__file__).parent / "goldens"
# name: (format, subfolder, files of cases)
CHECKPOINTS = {
    "openjev-4b": ("openjev-4b", None, ["cases"]),
    "bert4jev": ("bert4jev", None, ["cases"]),
    "laya": ("laya", None, ["cases"]),
    "laya-multilingual": ("laya", "multilingual", ["cases_multilingual"]),
    "laya-parallel": ("laya", None, ["cases_parallel"]),
    "clef": ("joint-head", None, ["cases", "cases_combining_marks"]),
}


def cases(name):
    folder, _, files = CHECKPOINTS[name]
    return [case for file in files for case in json.loads((GOLDENS / folder / f"{file}.json").read_bytes())]


def copy(name, parent):
    """A copy of the repository, to change at will."""
    folder = shutil.copytree(GOLDENS / CHECKPOINTS[name][0] / "checkpoint", parent / name)
    if name == "laya-parallel":
        change(folder / "rl_agent_config.json", option_layout="parallel")
    return folder


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | settings))


def load(folder, **settings):
    return openjev.load(folder, dtype="float32", device="cpu", **settings)


def golden(name, **settings):
    return load(GOLDENS / CHECKPOINTS[name][0] / "checkpoint", subfolder=CHECKPOINTS[name][1], **settings)


def distributions(answers):
    """Each question's probabilities, with a noul as [false, true]."""
    return {
        key: [1 - answer["noul"], answer["noul"]] if "noul" in answer else list(answer["probabilities"].values())
        for key, answer in answers.items()
    }


def distance(answers, expected):
    found = distributions(answers)
    assert list(found) == list(expected)
    return max(abs(p - q) for key in found for p, q in zip(found[key], expected[key], strict=True))
