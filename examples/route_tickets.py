"""Fine-tune on a CSV of tickets, calibrate to 2% error, and hand the tickets that remain to a person."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from make_tickets import make_tickets

import openjev
from openjev import DecisionTrainer, DecisionTrainingArguments, OpenJevModel
from openjev.data import Example, write_rows
from openjev.training import split_examples

QUESTIONS = Path(__file__).with_name("teams.json")
TARGET_ERROR = 0.02


def fine_tune(model: OpenJevModel, rows: Sequence[Example], folder: Path, epochs: float) -> None:
    args = DecisionTrainingArguments(
        str(folder),
        num_train_epochs=epochs,
        per_device_train_batch_size=16,
        lora_rank=16,
        frozen_layers=1 / 3,
        learning_rate=7e-4,
        head_learning_rate=3e-4,
        warmup_steps=0.05,
        disable_dropout=True,
        save_strategy="no",
        report_to="none",
    )
    DecisionTrainer(model, args, rows).train()


def route(model: OpenJevModel, tickets: Sequence[Example], folder: Path) -> None:
    questions = json.loads(QUESTIONS.read_text())
    texts = [ticket.request.state for ticket in tickets]
    results = model.decide_batch({"state": text, "questions": questions} for text in texts)
    rows = []
    for text, answers in zip(texts, results, strict=True):
        team = answers["team"]
        rows.append({"text": text, "send_to": "a person" if team["abstained"] else team["choice"]})
    write_rows(folder / "routed.csv", rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("tickets", nargs="?", help="a table with the columns text and team (default: invented ones)")
    parser.add_argument("--model", help="a folder or a Hub name (default: the shipped model)")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--output", type=Path, default=Path("runs/route-tickets"), help="a new folder")
    arguments = parser.parse_args(argv)
    output = arguments.output
    if output.exists():
        parser.error(f"{output} exists; remove it, or name another --output")

    examples = openjev.read_examples(arguments.tickets or make_tickets(output / "tickets.csv"), questions=QUESTIONS)
    # Showing 2% takes at least 149 accepted answers from half of the calibration rows, so those get a large share.
    splits = split_examples(examples, selection=0, calibration=0.45, test=0.15)
    model = openjev.load(arguments.model, dtype="float32")
    fine_tune(model, splits.train, output, arguments.epochs)

    try:
        openjev.calibrate(model, splits.calibration, target_error=TARGET_ERROR)
    except ValueError as error:
        model.save_pretrained(output / "uncalibrated", thin=model.loaded_thin)
        raise SystemExit(f"Nothing was routed, since {error}. The model is in {output / 'uncalibrated'}") from None
    model.save_pretrained(output / "model", thin=model.loaded_thin)

    kept = openjev.evaluate(model, splits.test)["abstention"]
    print(f"Of {len(splits.test)} unseen tickets, {kept['coverage']:.0%} were routed, and the rest go to a person.")
    print(f"Error among those routed: {kept['error']:.1%}, for a target of {TARGET_ERROR:.0%}.")
    route(model, splits.test, output)
    print(f"Wrote routed.csv and the model to {output}")


if __name__ == "__main__":
    main()
