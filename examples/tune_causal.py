"""LoRA-tune a causal backbone, run the reinforcement stage, publish the model, and load it elsewhere."""

import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from make_tickets import make_tickets
from transformers import set_seed

import openjev
from openjev import DecisionTrainer, DecisionTrainingArguments, OpenJevModel, ReinforceCallback
from openjev.training import split_examples
from openjev.training.publishing import claim_repository

HERE = Path(__file__).parent
HEAD = {"set_dim": 128, "set_layers": 2, "set_heads": 4, "ffn_dim": 512}  # small, to suit a small backbone


def stage(folder: Path, steps: int, learning_rate: float) -> DecisionTrainingArguments:
    return DecisionTrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=16,
        lora_rank=8,
        learning_rate=learning_rate,
        warmup_steps=0.05,
        save_strategy="no",
        report_to="none",
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any causal backbone")
    parser.add_argument("--steps", type=int, default=60, help="of the first stage; the second takes a quarter as many")
    parser.add_argument("--push", metavar="REPO", help="upload to this Hub repository, which is private if it is new")
    parser.add_argument("--overwrite", action="store_true", help="replace the model that the repository holds")
    parser.add_argument("--output", type=Path, default=Path("runs/tune-causal"), help="a new folder")
    arguments = parser.parse_args(argv)
    output, steps = arguments.output, arguments.steps
    if output.exists():
        parser.error(f"{output} exists; remove it, or name another --output")
    repository = arguments.push and claim_repository(arguments.push, private=True, overwrite=arguments.overwrite)

    examples = openjev.read_examples(make_tickets(output / "tickets.csv", 800), questions=HERE / "teams.json")
    splits = split_examples(examples, selection=0)
    cut = len(splits.train) * 3 // 4
    early, late = splits.train[:cut], splits.train[cut:]
    set_seed(0)
    model = OpenJevModel.from_backbone(arguments.model, "branch", head=HEAD)

    def report(moment: str) -> None:
        scores = openjev.evaluate(model, splits.test)
        print(f"{moment}: accuracy {scores['accuracy']:.2f}, log loss {scores['log_loss']:.2f}")

    first = DecisionTrainer(model, stage(output, steps, 5e-4), early)
    first.train()
    report("After LoRA")
    reinforce = ReinforceCallback(replay=early)
    DecisionTrainer(first.model, stage(output, max(steps // 4, 1), 1e-4), late, callbacks=[reinforce]).train()
    report("After reinforcement")
    openjev.calibrate(model, splits.calibration)
    report("After calibration")

    # A thin model holds only the changes, and fetches its backbone. Nobody else could fetch a local one.
    thin = not Path(arguments.model).is_dir()
    upload = {"push_to_hub": True, "repo_id": repository} if repository else {}
    model.save_pretrained(output / "model", thin=thin, **upload)
    published = repository or output / "model"
    print(f"Loading {published} in another process, with Transformers alone:", flush=True)
    subprocess.run([sys.executable, HERE / "load_elsewhere.py", published], check=True)


if __name__ == "__main__":
    main()
