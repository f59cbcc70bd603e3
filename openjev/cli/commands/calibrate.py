"""Fit a model's probabilities to labelled rows, and when it should abstain, and save it."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...data.files import read_json
from ..data_options import load_examples
from ..options import load_model
from ..results import add_case_option, add_measuring_options, show_result

SETTINGS = ("binning", "threshold", "target_error", "confidence", "coverage", "case", "truncate", "seed")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, required=True, metavar="FOLDER", help="where to save the model")
    parser.add_argument("--overwrite", action="store_true", help="save there even if the folder is not empty")
    parser.add_argument("--binning", action="store_true", help="add histogram binning of the top probability")
    abstention = parser.add_mutually_exclusive_group()
    abstention.add_argument("--threshold", type=float, metavar="P", help="abstain below this top probability")
    abstention.add_argument(
        "--target-error", type=float, metavar="RATE", help="abstain so that at most this share of answers is wrong"
    )
    parser.add_argument(
        "--confidence", type=float, default=0.95, metavar="P", help="that --target-error is kept (default: 0.95)"
    )
    parser.add_argument("--coverage", type=float, metavar="P", help="add sets that hold the right option this often")
    parser.add_argument("--costs", metavar="FILE", help="JSON of {question id: {action: {option: cost}}}")
    add_case_option(parser)
    add_measuring_options(parser)


def run(arguments: Namespace) -> None:
    output = arguments.output
    if output.exists() and not output.is_dir():
        raise NotADirectoryError(f"{output} is a file; name a folder for the calibrated model")
    if output.exists() and any(output.iterdir()) and not arguments.overwrite:
        raise FileExistsError(f"{output} is not empty; name another folder, or pass --overwrite")
    costs = read_json(arguments.costs) if arguments.costs else None
    examples = load_examples(arguments)

    from ...evaluation import calibrate
    from ...evaluation.tables import calibration_tables

    model = load_model(arguments)
    result = calibrate(model, examples, costs=costs, **{name: getattr(arguments, name) for name in SETTINGS})
    if model.backbone.dtype.itemsize < 4:  # Saving these weights would round the stored ones.
        del model
        model = load_model(Namespace(**vars(arguments) | {"dtype": "stored", "device": "cpu"}))
        model.config.calibration = result["calibration"]
    model.save_pretrained(output, thin=model.loaded_thin)
    remarks = [f"Saved the calibrated model to {output}"]  # The notes were logged as warnings.
    show_result(result | {"output": str(output)}, arguments.json, calibration_tables(result), remarks)
