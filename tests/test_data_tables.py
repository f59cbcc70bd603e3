"""Tables as people save them give the clean file's result, or a message that names the cause."""

import csv
import datetime
import resource

import openpyxl
import pandas
import pytest
from scripted import Scripted

import openjev
from openjev.data import read_examples, write_rows
from openjev.data.sources import read_rows

CLEAN = 'text,label\n"Café, again",NA\n"two\nlines",007\nthird,TRUE\nfourth,1.0\nfifth,None\n'
EXPECTED = [("Café, again", "NA"), ("two\nlines", "007"), ("third", "TRUE"), ("fourth", "1.0"), ("fifth", "None")]


def delimited(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"Café{delimiter}", "Café,")


def pairs(path, **options):
    examples = read_examples(path, **options)
    return [(item.request.state, item.request.questions[0].keys[item.answers[0]]) for item in examples]


def saved(tmp_path, content, encoding="utf-8"):
    (tmp_path / "a.csv").write_bytes(content.encode(encoding))
    return tmp_path / "a.csv"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        delimited(";"),
        delimited("\t"),
        "sep=;\n" + delimited(";"),
        "Tickets, March, by text\n\n" + delimited(";"),
        "Text\n" + CLEAN,
        "Tickets,\n,\n" + CLEAN,
        CLEAN.replace("third", "\n,\nthird") + "\n\n",
        CLEAN.replace("text,label", " TEXT , Label ,,"),
        CLEAN.replace("third,TRUE", " third , TRUE "),
    ],
)
def test_variants_give_the_clean_result(tmp_path, content):
    assert pairs(saved(tmp_path, content)) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_an_encoding_is_asked_for_and_never_guessed(tmp_path, encoding):
    path = saved(tmp_path, CLEAN, encoding)
    with pytest.raises(ValueError, match="--encoding"):
        read_examples(path)
    assert pairs(path, encoding=encoding) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "a,b,c\n", "line 8: it has 3 cells and the header has 2"),
        (CLEAN + '"open,NA\nnext,NA\n', "line 8: a cell opens with a quotation mark"),
        (CLEAN + CLEAN, "line 8: it repeats the header"),
        (CLEAN + "sixth,\n", "line 8: it has no label"),
        (CLEAN + ",NA\n", "line 8: the text is empty"),
        (CLEAN + "sixth,na\n", "line 8: the label 'na' differs from 'NA' at .* line 2"),
        ("text,label\na,card\nb,ｃａｒｄ\n", "line 3: the label .* differs"),
        ("text,label,label\na,b,c\n", "'label' twice"),
        ("text,a,b\nx,y,z\n", "name the labels with --label"),
        ("id,text\n1,x\n2,y\n", "name the labels with --label"),
        ("body,label\nx,y\n", "--text. Line 1 has 'body', 'label'"),
        ("hello,voice\nhi,text\nbye,voice\n", "line 1 looks like a row"),
        ("text,label\nx,same\ny,same\n", "only 'same'"),
        ("text,label\n" + "".join(f"x,{n}\n" for n in range(300)), "more than 255 different labels"),
        ("text,label\n", "has no rows"),
        ("", "is empty"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_examples(saved(tmp_path, content))


def test_an_accent_is_one_label_however_it_is_stored(tmp_path):
    path = saved(tmp_path, "text,label\na,é\nb,e\u0301\nc,e\n")
    assert pairs(path) == [("a", "é"), ("b", "é"), ("c", "e")]


def test_a_single_column_keeps_its_commas(tmp_path):
    rows = read_rows(saved(tmp_path, 'text\none, two; three\n"four, five"\n' + "x" * 200_000))
    assert [row.cells["text"] for row in rows] == ["one, two; three", "four, five", "x" * 200_000]


def test_a_header_may_have_line_breaks(tmp_path):
    path = saved(tmp_path, 'Export\n"Ticket\nid";"Message\ntext";label\n1;late;a\n2;lost;b\n')
    first, second = read_examples(path, text="Message text")
    assert (first.request.state, first.columns, second.place) == ("late", {"Ticket id": "1"}, f"{path} line 6")


def test_header_case_does_not_matter_to_rows_with_their_own_questions(tmp_path):
    questions = '"{""q"": {""type"": ""noul"", ""instructions"": ""Is it?""}}"'
    row = f'late,{questions},"{{""q"": true}}","{{""q"": [0.25, 0.75]}}",2,,north\n'
    (example,) = read_examples(saved(tmp_path, "State,Questions,ANSWERS,Targets, Weight ,Images,Region\n" + row))
    assert (example.request.state, example.targets, example.weight) == ("late", ((0.25, 0.75),), 2)
    assert example.columns == {"Region": "north"}


def test_groups_ignore_header_case_and_stray_spaces(tmp_path):
    path = saved(tmp_path, "text,label,Source\na,x,web\nb,y,web \nc,x,mail\n")
    model = Scripted(lambda state, question: [1.0, 0.0])
    for by in None, "source":
        groups = openjev.evaluate(model, path, by=by, case="SOURCE")["by"]["source"]
        assert {name: group["accuracy"] for name, group in groups.items()} == {"mail": 1, "web": 0.5}


def test_a_workbook_has_plain_dates_and_line_breaks(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["text", "day", "moment"])
    book.active.append(["two_x000D_\nlines", datetime.date(2024, 3, 1), datetime.datetime(2024, 3, 1, 9, 30)])
    book.save(tmp_path / "a.xlsx")
    (row,) = read_rows(tmp_path / "a.xlsx")
    assert row.cells == {"text": "two\nlines", "day": "2024-03-01", "moment": "2024-03-01 09:30:00"}


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("March")
    for row in ["Tickets"], [], [None, "Text", "Label"], [None, "a", 7], [], [None, "b", True], [None, "c", 1]:
        sheet.append(row)
    sheet["C4"].number_format, sheet["C7"].number_format = "000", "0.0"
    book.save(path := tmp_path / "a.xlsx")
    assert pairs(path) == [("a", "007"), ("b", "TRUE"), ("c", "1.0")]
    assert read_examples(path)[1].place.endswith("row 6")

    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(ValueError, match="choose one with --split"):
        read_examples(path)
    assert len(read_examples(path, split="March")) == 3


def test_written_cells_stay_text(tmp_path):
    texts = ["=1+1", "@SUM(A1)", "-2+3", "-5", "007", "#N/A"]
    for name in "a.csv", "a.xlsx", "a.parquet":
        write_rows(tmp_path / name, ({"=text": text, "p": 0.5} for text in texts))
    with (tmp_path / "a.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["'=text", "'=1+1", "'@SUM(A1)", "'-2+3", "-5", "007", "#N/A"]
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    assert [(cell.value, cell.data_type) for cell in sheet["A"]] == [(text, "s") for text in ["=text", *texts]]
    assert sheet["B2"].value == 0.5
    assert pandas.read_parquet(tmp_path / "a.parquet").to_dict("list") == {"=text": texts, "p": [0.5] * 6}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # openpyxl's, on its abandoned files
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl.gz", "a.xlsx", "a.parquet"])
def test_a_write_that_runs_out_of_room_leaves_the_earlier_file(tmp_path, name):
    (path := tmp_path / name).write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError):
            write_rows(path, [{"text": str(number**9)} for number in range(1000)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("earlier", [path])
