"""The scripts that train, measure and publish the shipped model, on a tiny backbone and invented sources."""

import gzip
import json
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import tiny

import openjev
from scripts.shipped_model import measure, mixture, train
from scripts.shipped_model.generators.asking import Draw

ROOT = Path(__file__).parents[1]
COLOURS = ["red", "green", "blue", "black", "white", "pink", "grey", "brown"]


def rows_of(source, count):
    question = {"type": "choice", "instructions": "Which colour?", "criteria": dict.fromkeys(COLOURS)}
    return [
        {
            "id": f"{source}-{number}",
            "state": f"Box {number} is {COLOURS[number % 8]}.",
            "questions": {"colour": question},
            "answers": {"colour": COLOURS[number % 8]},
            "source": source,
        }
        for number in range(count)
    ]


SOURCES = {"banking77": rows_of("banking77", 100), "boxes": rows_of("boxes", 400)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for split, size in (("train", 400), ("test", 12), ("transfer", 8)):
        (folder / split).mkdir()
        for name, rows in SOURCES.items():
            lines = "".join(json.dumps(row) + "\n" for row in rows[:size])
            (folder / split / f"{name}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    return folder


def test_no_state_that_is_kept_apart_is_trained_on():
    trained = list(islice(mixture.mixture(SOURCES), 1500))
    harder = list(islice(mixture.harder(mixture.mixture(SOURCES)), 500))
    assert {mixture.part_of(row) for row in harder if "template" in row} == {"train"}
    apart = [mixture.kept_apart(part, SOURCES, 50) for part in ("selection", "calibration")]
    numbers = [{row["id"].split("-", 1)[1] for row in rows} for rows in (trained, *apart)]
    assert all(numbers) and sum(map(len, numbers)) == len(set.union(*numbers))
    counts = Counter(row["source"].split("_")[0] for row in trained)
    assert counts["generated"] / 1500 == pytest.approx(0.22, abs=0.03)
    assert counts["banking77"] / counts["boxes"] == pytest.approx(3.5 * (100 / 400) ** 0.5, rel=0.15)


def test_balancing_keeps_every_row_and_evens_out_the_parts_of_a_batch():
    sizes = (900, 5, 200, 61, 60, 890, 6, 201, 30)
    rows = [row | {"state": "x " * size} for row, size in zip(rows_of("a", 9), sizes, strict=True)]
    assert sorted(row["id"] for row in mixture.balanced(rows, 4, 2)) == [row["id"] for row in rows]
    dealt = [len(row["state"]) // 2 for row in mixture.balanced(rows[:8], 4, 2)]
    assert all(abs(sum(dealt[low : low + 2]) - sum(dealt[low + 2 : low + 4])) <= 11 for low in (0, 4))


def test_a_shortened_list_keeps_its_answer():
    for row in rows_of("a", 16):
        options = mixture.shortened(row, Draw(row["id"]))["questions"]["colour"]["criteria"]
        assert len(options) == 6 and row["answers"]["colour"] in options


def test_the_recipe_ships_the_stage_with_the_lower_log_loss_and_its_figures_are_those_of_decide(data, tmp_path):
    backbone, output = tiny.publish(tmp_path / "backbone", nli=True), tmp_path / "model"
    settings = ["--rounds", "16", "16", "16", "16", "--last-rows", "16"]
    places = ["--work", tmp_path / "work", "--output", output, "--backbone", backbone]
    train.main(
        [str(data), *map(str, places), *settings, "--set", "{frozen_layers: 1, learning_rate: 0.02, truncate: true}"]
    )
    record = json.loads((output / "training.json").read_text())
    losses = {stage["name"]: stage["selection"]["log_loss"] for stage in record["stages"][4:]}
    assert losses["reinforcement"] != losses["control"]
    assert losses[record["shipped"]] == min(losses.values())
    model = openjev.load(output)
    assert model.config.calibration["temperatures"]

    sizes = ["--rows", "12", "--banking", "5", "--pairs", "4", "--sets", "test", "banking77", "held_out_templates"]
    measure.main([str(data), "--model", str(output), "--output", str(tmp_path / "figures"), *sizes])
    rows = SOURCES["boxes"][:12]
    right = [
        a["colour"]["choice"] == row["answers"]["colour"] for a, row in zip(model.decide_batch(rows), rows, strict=True)
    ]
    assert json.loads((tmp_path / "figures/test.json").read_text())["mean"][0] == pytest.approx(sum(right) / 12)


def test_a_pair_counts_only_if_both_sides_are_right():
    model, (first, second) = tiny.model(), rows_of("a", 2)
    picks = [answers["colour"]["choice"] for answers in model.decide_batch([first, second])]
    wrong = next(colour for colour in COLOURS if colour != picks[1])
    labelled = [(first, picks[0], "good"), (second, picks[1], "good"), (first, picks[0], "bad"), (second, wrong, "bad")]
    rows = [row | {"answers": {"colour": answer}, "pair": pair} for row, answer, pair in labelled]
    figures = measure.all_right(model, rows, "source")["all"]
    assert figures["cases"] == 2
    assert figures["share"] == pytest.approx([0.5, 0.0945, 0.9055], abs=1e-4)


def test_publishing_uploads_the_real_files_and_overwrites_nothing_unasked(hub):
    code = """
        sys.path.insert(0, sys.argv[1])
        from scripts.shipped_model.publish import main
        main(["you/base"])
        try:
            main(["you/base"])
        except FileExistsError as error:
            print(json.dumps(str(error)))
    """
    assert "not empty" in hub.run(code, ROOT)
    files = {path.name: path.read_bytes() for path in (ROOT / "hub_repo").iterdir() if path.is_file()}
    assert hub.repos["you/base"] == files
