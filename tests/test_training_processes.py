"""Training across processes: DDP, FSDP2's sharding, and models that go to the Hub and come back."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lessons
import pytest
import tiny
import torch
import training_worker
from test_training_command import write_tickets
from torch.testing import assert_close

import openjev

TESTS = Path(__file__).parent


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    tiny.model().save_pretrained(folder / "start")
    command = ["train", write_tickets(folder), "--model", folder / "start", "--output", folder / "model", "--cpu"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=2", TESTS / "training_worker.py", folder]
    done = subprocess.run(
        [*launch, *command, "--steps", "2", "--rl"],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return torch.load(folder / "results.pt") | {"model": folder / "model"}


def test_ddp_equals_one_full_batch(two_processes, tmp_path):
    assert_close(two_processes["ddp"], training_worker.run(tmp_path, per_device_train_batch_size=8), atol=1e-5, rtol=0)


def test_ddp_resumes_exactly(two_processes):
    assert_close(*two_processes["resumed"], atol=0, rtol=0)


def test_sharded_gradients_equal_plain_ones(two_processes):
    for backbone, found in two_processes["fsdp"].items():
        assert_close(found, training_worker.gradients(backbone, lessons.mixed(6)), atol=1e-5, rtol=1e-4)


def test_the_command_runs_under_torchrun(two_processes):
    stages = json.loads((two_processes["model"] / "training.json").read_text())["stages"]
    assert [(stage["steps"], stage["batch"]) for stage in stages] == [(2, 32), (2, 32)]
    assert openjev.load(two_processes["model"]).config.calibration["temperatures"]


def test_trained_models_come_back_from_the_hub(hub, tmp_path):
    tiny.model("deberta-v2", calibration={"temperatures": {"default": 3.0}}).save_pretrained(tmp_path / "base")
    hub.add("user/base", tmp_path / "base")
    hub.add("user/nli", tiny.publish(tmp_path / "nli", nli=True))
    training = """
        sys.path.insert(0, sys.argv[1])
        import lessons, openjev, tiny
        from openjev.cli import main

        blocked = {name: sys.modules[name] for name in ("datasets", "evaluate")}
        settings = {"lora_rank": 2, "max_steps": 3, "learning_rate": 0.01, "hub_model_id": "user/adapter"}
        trainer = lessons.trainer("adapter", openjev.load("user/base"), lessons.mixed(), **settings)
        trainer.train()
        trainer.push_to_hub(license="mit")

        for name in blocked:
            del sys.modules[name]
        command = ["train", sys.argv[2], "--model", "user/nli", "--steps", "2", "--push-to-hub", "--output"]
        assert main([*command, "tickets"]) == 0
        assert main([*command, "elsewhere/tickets"]) == 1
        print(json.dumps([model.decide(**tiny.REQUEST) for model in (trainer.model, openjev.load("tickets"))]))
    """
    adapted, tickets = hub.run(training, TESTS, write_tickets(tmp_path), without=("datasets", "evaluate"))
    assert {"delta.safetensors", "README.md"} <= set(hub.repos["user/tickets"])
    assert hub.commit("user/nli") in hub.repos["user/tickets"]["README.md"].decode()

    loading = """
        from peft import PeftModel
        from transformers import AutoModel

        def load(name):
            return AutoModel.from_pretrained(name, trust_remote_code=True)

        through_peft = PeftModel.from_pretrained(load("user/base"), "user/adapter")
        models = [load("user/base"), load("user/adapter"), through_peft, load("user/tickets")]
        print(json.dumps([model.decide(**json.loads(sys.argv[1])) for model in models]))
    """
    base, *found = map(tiny.probabilities, hub.run(loading, json.dumps(tiny.REQUEST), without=("openjev",)))
    assert base != pytest.approx(tiny.probabilities(adapted), abs=1e-3)
    for answers, expected in zip(found, (adapted, adapted, tickets), strict=True):
        assert answers == pytest.approx(tiny.probabilities(expected), abs=1e-5)
