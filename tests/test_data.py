"""Labelled data: every source and shape gives the examples that it should."""

import gzip
import json
import pickle
import subprocess
import sys

import datasets
import pandas
import pytest
import tiny

from openjev.data import read_examples
from openjev.data.files import atomic_write

TABLE = [{"text": "late again", "label": "shipping"}, {"text": "charged twice", "label": "billing"}]
ROW = {
    **tiny.REQUEST,
    "answers": {"team": "shipping", "anger": 1, "refund": True, "urgent": False},
    "targets": {"anger": [0.25, 0.5, 0.25]},
    "source": "invented",
}
OPTIONS = [{"id": name, "name": "same", "criteria": name} for name in "abc"]
BENCHMARK_ROW = {"id": 7, "state": "s", "question": "Which?", "options": OPTIONS, "task": "multichoice"}


def labelled(examples):
    return [
        (example.request.state, *(q.keys[i] for q, i in zip(example.request.questions, example.answers, strict=True)))
        for example in examples
    ]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    "name", ["a.csv", "a.tsv", "a.csv.gz", "a.xlsx", "a.json", "a.jsonl", "a.parquet", "lines.json"]
)
def test_every_format_gives_the_same_examples(tmp_path, name):
    frame, path = pandas.DataFrame(TABLE), tmp_path / name
    if name.endswith("xlsx"):
        frame.to_excel(path)
    elif name.endswith("parquet"):
        frame.to_parquet(path)
    elif "json" in name:
        frame.to_json(path, orient="records", lines=name != "a.json")
    else:
        frame.to_csv(path, sep="\t" if "tsv" in name else ",")
    examples = read_examples(path)
    assert labelled(examples) == [("late again", "shipping"), ("charged twice", "billing")]
    assert examples[0].request.questions[0].keys == ["billing", "shipping"]
    assert examples[0].targets == ((0.0, 1.0),)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_rows_are_told_by_their_layout(tmp_path, name):
    rows, path = [{"text": "a stray {", "label": "x"}, {"text": "b", "label": "y"}], tmp_path / name
    for content in json.dumps(rows), json.dumps(rows, indent=1), "\n" + "\n\n".join(map(json.dumps, rows)):
        path.write_text(content)
        assert labelled(read_examples(path)) == [("a stray {", "x"), ("b", "y")]


@pytest.mark.parametrize("column", ["text", "label"])
def test_bytes_are_not_taken_for_text(column):
    with pytest.raises(ValueError, match="of type bytes"):
        read_examples([row | {column: row[column].encode()} for row in TABLE])


@pytest.mark.parametrize("make", [list, iter, datasets.Dataset.from_list, pandas.DataFrame])
def test_rows_in_memory(make):
    assert labelled(read_examples(make(TABLE))) == [("late again", "shipping"), ("charged twice", "billing")]


def test_examples_on_disk_act_as_a_sequence(tmp_path):
    rows = [{"text": f"row {n}", "label": n % 3} for n in range(2500)]
    examples = read_examples(write_lines(tmp_path / "a.jsonl", rows))
    assert len(examples) == 2500
    assert labelled([examples[-1], *examples[1023:1026:2]]) == [("row 2499", "0"), ("row 1023", "0"), ("row 1025", "2")]
    assert pickle.loads(pickle.dumps(examples))[2000] == examples[2000]
    assert read_examples(examples) is examples


def test_examples_in_memory_need_no_heavy_import():
    code = f"""import sys, openjev.data as data
assert len(data.read_examples(data.read_examples({TABLE}))) == 2
assert not {{"datasets", "pyarrow", "torch"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_rows_with_their_own_questions(tmp_path):
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(json.dumps({**ROW, "state": "a\u2028b", "weight": 2}, ensure_ascii=False).encode()))
    (example,) = read_examples(path)
    assert example.request.state == "a\u2028b"
    assert example.answers == (1, 1, 1, 0)
    assert example.targets == ((0, 1, 0), (0.25, 0.5, 0.25), (0, 1), (1, 0))
    assert (example.weight, example.columns, example.place) == (2, {"source": "invented"}, f"{path} line 1")


def test_openjev_data_columns(tmp_path):
    row = {**BENCHMARK_ROW, "task": "score", "answer": {"kind": "soft", "probabilities": [0.25, 0.75, 0]}}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "SFT.parquet")
    (example,) = read_examples(tmp_path, split="SFT")
    (question,) = example.request.questions
    assert (question.type, question.instructions) == ("score", "Which?")
    assert [(option.name, option.description) for option in question.options] == [("same", name) for name in "abc"]
    assert (example.targets, example.answers, example.correct) == (((0.25, 0.75, 0),), (1,), None)


def test_mmdm_rows_may_have_several_right_options():
    row = {**BENCHMARK_ROW, "gold": [0.5, 0, 0.5], "label_semantics": "set_hard", "correct_option_ids": ["a", "c"]}
    (example,) = read_examples([row])
    assert example.correct == (frozenset({0, 2}),)
    assert example.columns == {"id": 7, "task": "multichoice", "label_semantics": "set_hard"}


def test_class_labels_become_their_names(tmp_path, monkeypatch):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["pos", "neg", "mix"]))
    data = datasets.Dataset.from_dict({"text": ["good", "bad"], "label": [0, 1]}, features)
    splits = datasets.DatasetDict(train=data.select([0]), test=data)
    data.to_parquet(tmp_path / "a.parquet")
    splits.save_to_disk(tmp_path / "saved")
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: splits[split] if split else splits)
    for source, split in (tmp_path / "a.parquet", None), (tmp_path / "saved", "test"), ("someone/reviews", "test"):
        examples = read_examples(source, split=split)
        assert labelled(examples) == [("good", "pos"), ("bad", "neg")]
        assert examples[0].request.questions[0].keys == ["pos", "neg", "mix"]
    with pytest.raises(ValueError, match="splits 'train', 'test'; choose one"):
        read_examples("someone/reviews")
    with pytest.raises(ValueError, match="row 1: it has no label"):
        read_examples(datasets.Dataset.from_dict({"text": ["good", "bad"], "label": [0, -1]}, features))


def test_options_that_arrow_merged_are_refused():
    def row(instructions, *options, **more):
        question = {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(options)}
        return {"state": "s", "questions": {"q": question}, "answers": {"q": options[0]}, **more}

    alike = [row("Which?", "a", "b")] * 2
    assert labelled(read_examples(datasets.Dataset.from_list(alike))) == [("s", "a")] * 2
    shuffled = [row("Which?", *order, targets={"q": [0.9, 0.1]}) for order in ("ab", "ba")]
    for rows in [row("Which?", "a", "b"), row("Who?", "c", "d")], shuffled:
        with pytest.raises(ValueError, match="row 1: Arrow has merged"):
            read_examples(datasets.Dataset.from_list(rows))


def test_a_folder_never_mixes_splits(tmp_path):
    write_lines(tmp_path / "a_train.jsonl", TABLE)
    write_lines(tmp_path / "b_train.jsonl", TABLE)
    assert len(read_examples(tmp_path)) == 4
    write_lines(tmp_path / "a_test.jsonl", TABLE)
    with pytest.raises(ValueError, match="splits 'test', 'train'"):
        read_examples(tmp_path)
    assert len(read_examples(tmp_path, split="test")) == 2


def test_several_label_and_text_columns():
    rows = [{"a": "x", "b": "y", "Team": "one", "mood": "up", "n": 1}, {"a": "z", "b": "", "Team": "two", "mood": ""}]
    rows.append({"a": "v", "b": "w", "Team": "", "mood": "down"})
    examples = read_examples(rows, text=["a", "b"], label=["team", "mood"])
    states = [{"a": row["a"], "b": row["b"]} for row in rows]
    assert labelled(examples) == [(states[0], "one", "up"), (states[1], "two"), (states[2], "down")]
    assert examples[0].columns == {"n": 1}


def test_the_only_other_column_is_the_label():
    examples = read_examples([{"text": "x", "Category": name} for name in "ba"], instructions="Which one?")
    (question,) = examples[0].request.questions
    assert (question.id, question.instructions, question.keys) == ("category", "Which one?", ["a", "b"])


def test_questions_give_types_descriptions_and_absent_options(tmp_path):
    (tmp_path / "q.json").write_text(json.dumps(tiny.QUESTIONS), encoding="utf-8-sig")
    (tmp_path / "a.csv").write_text("text,team,anger,refund,urgent\nx,Billing,furious,TRUE,no\ny,billing,1.0,0,Yes\n")
    examples = read_examples(tmp_path / "a.csv", questions=tmp_path / "q.json")
    assert [example.answers for example in examples] == [(0, 2, 1, 0), (0, 1, 0, 1)]
    assert examples[0].request.questions[0].options[0].description == "Charges and refunds"


def test_levels_named_by_numbers_are_never_read_as_indices():
    stars = {"stars": {"type": "score", "criteria": ["1", "2", "3"]}}
    assert read_examples([{"text": "x", "label": 1}], questions=stars)[0].answers == (0,)
    with pytest.raises(ValueError, match="'0' is not one of the options"):
        read_examples([{"text": "x", "label": 0}], questions=stars)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answers": {**ROW["answers"], "team": "sales"}}, "question 'team': 'sales' is not one of the options"),
        ({"answers": {**ROW["answers"], "anger": 3}}, "3 is not a level"),
        ({"answers": {**ROW["answers"], "refund": "maybe"}}, "no answer to a noul"),
        ({"answers": {**ROW["answers"], "taem": "billing"}}, "'answers' has 'taem'"),
        ({"answers": {}}, "it has no answer"),
        ({"targets": {"anger": [0.5, 0.5]}}, "must list 3 probabilities"),
        ({"targets": {"anger": [1, 2, 1]}}, "sums to 4"),
        ({"targets": {"anger": [float("nan"), 1, 0]}}, "numbers from 0 to 1"),
        ({"weight": -1}, "'weight' must be"),
        ({"state": None}, "the state is missing"),
    ],
)
def test_every_bad_row_is_named(tmp_path, change, message):
    path = write_lines(tmp_path / "a.jsonl", [ROW, ROW | change, ROW, ROW | change])
    with pytest.raises(ValueError, match=f"line 2: .*{message}.*\n.*line 4: "):
        read_examples(path)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_write_leaves_the_earlier_file(tmp_path, failure):
    path = tmp_path / "a.txt"
    path.write_text("earlier")
    path.chmod(0o600)
    with pytest.raises(failure), atomic_write(path) as temporary:
        temporary.write_text("half")
        raise failure
    assert path.read_text() == "earlier"
    with atomic_write(path) as temporary:
        temporary.write_text("later")
    assert (path.read_text(), path.stat().st_mode & 0o777, list(tmp_path.iterdir())) == ("later", 0o600, [path])
