"""Run by torchrun in two processes, for test_training_processes.py."""

import sys
from pathlib import Path

import lessons
import tiny
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from openjev.cli import main
from openjev.training import DecisionCollator, ReinforceCallback

STEPS = {"max_steps": 3, "max_options": 3, "train_sampling_strategy": "sequential", **lessons.PLAIN_STEPS}


def run(folder, **settings):
    """Two supervised steps on sampled options, one of reinforcement, and an evaluation that fills no last batch."""
    callbacks = [ReinforceCallback("exact", start=2)]
    trainer = lessons.trainer(folder, tiny.model(), lessons.mixed(), callbacks=callbacks, **STEPS, **settings)
    trainer.train()
    return lessons.weights(trainer.model) | {"loss": trainer.evaluate(lessons.mixed(7))["eval_loss"]}


def resumed(folder, **settings):
    def train(*callbacks, resume=None):
        saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "max_options": 3, "learning_rate": 0.01}
        model, rows = tiny.model("bert"), lessons.mixed()
        return lessons.trained(folder, model, rows, callbacks=list(callbacks), resume=resume, **saving, **settings)

    whole = train()
    distributed.barrier()
    return whole, train(resume=folder / "checkpoint-2")


def gradients(backbone, rows, mesh=None):
    model = tiny.model(backbone)
    if mesh:
        for layer in model.backbone.layers:
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
    model(**DecisionCollator(model)(rows)).loss.backward()
    return {name: p.grad.full_tensor() if mesh else p.grad for name, p in model.named_parameters()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    shared = {"ddp_backend": "gloo", "per_device_train_batch_size": 2}
    results = {"ddp": run(folder, gradient_accumulation_steps=2, token_budget=70, **shared)}
    results["resumed"] = resumed(folder / "resumed", **shared)
    mesh, own = init_device_mesh("cpu", (2,)), lessons.mixed(6)[3 * distributed.get_rank() :][:3]
    results["fsdp"] = {backbone: gradients(backbone, own, mesh) for backbone in ("llama", "qwen3_5_text")}
    if distributed.get_rank() == 0:
        torch.save(results, folder / "results.pt")
    sys.exit(main(sys.argv[2:]))
