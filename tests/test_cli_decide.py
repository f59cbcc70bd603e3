"""`openjev decide` gives what the library gives, for one request and for files of rows."""

import csv
import gzip
import io
import json
import os
import resource
import socket
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import tiny

import openjev
from openjev.bulk import job
from openjev.cli import main
from openjev.cli.commands import decide, train
from openjev.data.sources import read_rows

TEXTS = [f"message {number}, " + "very " * (number % 4) + "late" for number in range(10)]
TABLE = ["rows.csv", "--questions", "q.json"]


@pytest.fixture
def model(monkeypatch, tmp_path):
    """The model that the command loads, in a folder that holds a request, questions and a table."""
    model = tiny.model()
    monkeypatch.setattr(decide, "load_model", lambda arguments: model)
    monkeypatch.setattr(job, "CPU_CHUNK_ROWS", 3)
    monkeypatch.chdir(tmp_path)
    Path("request.json").write_text(json.dumps(tiny.REQUEST, indent=1), encoding="utf-8-sig")
    Path("q.json").write_text(json.dumps(tiny.QUESTIONS))
    write_table(TEXTS)
    return model


def write_table(texts):
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([("id", "Text", "Team"), *((f"00{n}", text, "old") for n, text in enumerate(texts))])


def run(*arguments):
    return main(["decide", *arguments])


def type_in(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def assert_answered(model, path, texts=TEXTS, questions=tiny.QUESTIONS):
    records = [json.loads(line) for line in Path(path).read_text().splitlines()]
    assert [record["Text"] for record in records] == texts
    expected = model.decide_batch([{"state": text, "questions": questions} for text in texts])
    for record, answers in zip(records, expected, strict=True):
        assert tiny.probabilities(record["answers"]) == pytest.approx(tiny.probabilities(answers), abs=1e-5)


def count_rows(monkeypatch, model, stop_at=None):
    """The sizes of the chunks that the model is given from now on. Ctrl-C comes at the chunk `stop_at`."""
    sizes = []

    def predict(encodings, *rest):
        if len(sizes) == stop_at:
            raise KeyboardInterrupt
        sizes.append(len(encodings))
        return type(model).predict(model, encodings, *rest)

    monkeypatch.setattr(model, "predict", predict)
    return sizes


@pytest.mark.parametrize(
    ("arguments", "typed"),
    [
        (["request.json"], ""),
        ([], json.dumps(tiny.REQUEST)),
        (["--state", tiny.STATE, "--questions", "q.json"], ""),
        (["--state", "-", "--questions", "request.json"], tiny.STATE + "\n"),
    ],
)
def test_json_is_the_systemone_response(model, monkeypatch, capsys, arguments, typed):
    type_in(monkeypatch, typed)
    assert run(*arguments, "--json", "--show-tokens") == 0
    assert json.loads(capsys.readouterr().out) == model.systemone(tiny.REQUEST)


def test_a_request_is_one_request_however_its_lines_are_broken(model):
    request = {"state": {"text": "late"}, "questions": tiny.QUESTIONS}
    Path("request.json").write_text(json.dumps(request).replace('"state": ', '"state":\n'))
    assert run("request.json", "--output", "out.json.gz") == 0
    assert json.loads(gzip.decompress(Path("out.json.gz").read_bytes())) == model.systemone(request)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"text": {"0": "late", "1": "lost"}}, "list of rows"),
        ({"text": ["late", "lost"], "id": [1, 2]}, "list of rows"),
        ({"data": [{"text": "late"}]}, "list of rows"),
        ({"state": "late", "images": 1}, "'images' is of type int"),
        ({"state": "late", "videos": ["clip"]}, "'videos' are not read"),
    ],
)
def test_json_of_another_shape_is_named(model, capsys, content, message):
    Path("other.json").write_text(json.dumps(content))
    assert run("other.json", "--noul", "Is it?") == 1
    assert message in capsys.readouterr().err


def test_settings_are_utf8_whatever_the_encoding_of_the_data(model, capsys):
    Path("q.json").write_text(json.dumps(tiny.QUESTIONS), encoding="utf-16")
    assert run(*TABLE) == 1
    assert capsys.readouterr().err.endswith("q.json is not utf-8 text; save it as UTF-8\n")
    Path("c.yaml").write_text("instructions: Which café?", encoding="utf-8-sig")
    arguments = Namespace(config="c.yaml", encoding="cp1252", set=[])
    assert train.read_settings(arguments) == {"instructions": "Which café?"}
    with pytest.raises(ValueError, match="label must be text, not 2024"):
        train.read_settings(Namespace(config=None, set=["label=2024"]))


def test_questions_from_flags(model, capsys):
    flags = ["--choice", "Team?", "a", "b", "--score", "Mood?", "low", "high", "--noul", "One?", "--noul", "Two?"]
    run("--state", "x", *flags, "--json", "--confidence", "top")
    questions = {
        "choice": openjev.Choice("Team?", ["a", "b"]),
        "score": openjev.Score("Mood?", ["low", "high"]),
        "noul": openjev.Noul("One?"),
        "noul_2": openjev.Noul("Two?"),
    }
    assert json.loads(capsys.readouterr().out)["answers"] == model.decide("x", questions, confidence="top")


def test_bars_show_text_as_text(model, capsys):
    names = ["[bold]a[/bold]", "b\x1b[2J"]
    run("--state", "x", "--choice", "Which?", *names)
    shown = capsys.readouterr().out
    first, second = model.decide("x", [openjev.Choice("Which?", names)])[0]["probabilities"].values()
    lines = [line.split()[:2] for line in shown.splitlines()]
    assert ["[bold]a[/bold]", f"{first:.1%}"] in lines
    assert ["b\\x1b[2J", f"{second:.1%}"] in lines
    assert "\x1b" not in shown


def test_show_tokens_prints_each_segment_under_its_parent(model, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    run("--state", "x", "--choice", "Which?", "a", "b", "--show-tokens")
    total, *lines = capsys.readouterr().out.split("\n\n")[0].splitlines()
    usage = model.systemone({"state": "x", "questions": [openjev.Choice("Which?", ["a", "b"])]})["usage"]
    assert total == f"{usage['input_tokens']} tokens"
    assert [line.index("(") for line in lines] == [4, 8, 12, 12]


@pytest.mark.parametrize("output", ["out.csv", "out.tsv.gz", "out.xlsx", "out.parquet"])
def test_a_table_keeps_its_columns_and_order(model, output):
    assert run(*TABLE, "--output", output) == 0
    rows = [row.cells for row in read_rows(output)]
    assert [list(row.values())[:3] for row in rows] == [[f"00{n}", text, "old"] for n, text in enumerate(TEXTS)]
    for row in rows:
        answers = model.decide(row["Text"], tiny.QUESTIONS)
        assert row["predicted_team"] == answers["team"]["choice"]
        found = [float(row[column]) for column in ("predicted_team_p_billing", "anger", "anger_confidence", "refund")]
        team, anger = answers["team"], answers["anger"]
        expected = [team["probabilities"]["billing"], anger["score"], anger["confidence"], answers["refund"]["noul"]]
        assert found == pytest.approx(expected, abs=1e-5)
    assert sorted(os.listdir()) == [output, "q.json", "request.json", "rows.csv"]


def test_rows_may_bring_their_own_questions(model, capsys):
    rows = [tiny.REQUEST | {"answers": "mine"}, {"state": {"a": 1}, "questions": [openjev.Noul("Is it?")]}]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run("rows.jsonl", "--json")
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["answers"], list(first["predicted_answers"])) == ("mine", list(tiny.QUESTIONS))
    assert second["predicted_answers"]["0"] == pytest.approx(model.decide(**rows[1])[0], abs=1e-5)


def test_fields_from_calibration_are_shown_and_get_columns(model, capsys):
    model.config.calibration = {"thresholds": {"default": None}, "set_thresholds": {"default": 0.0}}
    run("request.json")
    assert capsys.readouterr().out.count("abstained: true") == 4
    run(*TABLE, "--output", "out.csv")
    row = next(read_rows("out.csv")).cells
    assert row["refund_abstained"] == "true"
    assert sorted(json.loads(row["anger_prediction_set"])) == ["0", "1", "2"]


def test_too_long_a_row_is_refused_before_any_work_or_cut_on_request(model, monkeypatch, capsys):
    write_table([*TEXTS, "word " * 2000])
    sizes = count_rows(monkeypatch, model)
    assert run(*TABLE, "--output", "out.csv") == 1
    message = capsys.readouterr().err
    assert "rows.csv line 12" in message and "--truncate" in message and not sizes
    assert run(*TABLE, "--output", "out.csv", "--truncate") == 0
    assert [bool(row.cells["refund_truncated"]) for row in read_rows("out.csv")] == [False] * 10 + [True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*TABLE, "--output", "./rows.csv"], "overwrite the input"),
        ([*TABLE, "--output", "q.json"], "overwrite the input"),
        ([".", "--noul", "Is it?", "--output", "out.csv"], "inside the input folder"),
        ([*TABLE, "--output", "out.doc"], "cannot tell how to write"),
        ([*TABLE, "--text", "body"], "no header with a column 'body'"),
        (["rows.csv"], "there are no questions"),
        (["--state", "x"], "there are no questions"),
        (["missing.csv", "--noul", "Is it?"], "no file or folder missing.csv"),
        (["--state", "x", "--choice", "Which?", "a", "a"], "duplicate"),
        (["--state", "x", "--choice", "a,b"], "two or more"),
        (["--state", "x", "--questions", "rows.csv"], "rows.csv: not valid JSON"),
    ],
)
def test_faults_are_found_before_the_model_loads(model, monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(decide, "load_model", lambda arguments: pytest.fail("the model was loaded"))
    assert run(*arguments) == 1
    assert message in capsys.readouterr().err


def test_a_stopped_run_resumes_and_leaves_the_earlier_output_meanwhile(model, monkeypatch):
    Path("out.jsonl").write_text("earlier")
    count_rows(monkeypatch, model, stop_at=2)
    assert run(*TABLE, "--output", "out.jsonl") == 130
    assert Path("out.jsonl").read_text() == "earlier"
    sizes = count_rows(monkeypatch, model)
    assert run(*TABLE, "--output", "out.jsonl") == 0
    assert sizes == [3, 1]
    assert_answered(model, "out.jsonl")


@pytest.mark.parametrize("change", ["row", "questions", "weights", "calibration"])
def test_work_for_anything_else_is_not_reused(model, monkeypatch, change):
    count_rows(monkeypatch, model, stop_at=2)
    run(*TABLE, "--output", "out.jsonl")
    texts, questions = TEXTS, tiny.QUESTIONS
    if change == "row":
        write_table(texts := ["another", *TEXTS[1:]])
    elif change == "questions":
        Path("q.json").write_text(json.dumps(questions := questions | {"refund": openjev.Noul("Is it new?")}))
    elif change == "weights":
        model.load_state_dict(tiny.model(seed=1).state_dict())
    else:
        model.config.calibration = {"temperatures": {"default": 3.0}}
    sizes = count_rows(monkeypatch, model)
    run(*TABLE, "--output", "out.jsonl")
    assert sizes == ([3, 3, 1] if change == "row" else [3, 3, 3, 1])
    assert_answered(model, "out.jsonl", texts, questions)


def test_a_model_save_that_runs_out_of_room_is_a_message(model, capsys):
    model.save_pretrained("model")
    earlier = {path: path.read_bytes() for path in Path("model").iterdir()}
    Path("labelled.csv").write_text("text,label\nlate,a\nlost,b\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        status = main(["calibrate", "labelled.csv", "--model", "model", "--output", "model", "--overwrite"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "File too large" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("model").iterdir()} == earlier


def test_torchrun_shares_out_the_rows(model):
    model.save_pretrained("model")
    write_table(texts := [f"row {number}" for number in range(200)])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = ["openjev", "decide", *TABLE, "--model", "model", "--device", "cpu", "--output", "out.jsonl"]
    done = subprocess.run([sys.executable, "-m", *launch, "-m", *command], capture_output=True, text=True, timeout=600)
    assert done.stdout == "Wrote 200 rows to out.jsonl\n", done.stderr
    assert_answered(model, "out.jsonl", texts)
