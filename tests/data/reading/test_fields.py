"""Every field of a row is used, teaches nothing, is counted, or refuses its row by name."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hive_mega.data.encoding.faults import BadRecord
from hive_mega.data.encoding.records import Document
from hive_mega.errors import UserError
from tests.data.examples import answer, encoded, llava, noise, open_corpus, read_records, report, write_lines


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


TALK = [turn("user", "Q"), turn("assistant", "A")]


@pytest.fixture
def parse(tmp_path):
    """The turns, each unlearned answer in brackets, and the images' names."""

    (tmp_path / "b.png").touch()

    def parsed(row, *columns):
        ((_, record),) = read_records([write_lines(tmp_path / "a.jsonl", [row])], columns=columns)
        if isinstance(record, BadRecord):
            return str(record)
        texts = [f"[{text}]" if n in record.muted else text for n, (_, text) in enumerate(record.messages)]
        return [*texts, *(image.name for image in record.images)]

    return parsed


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "completion": "A", "system": "S"}, ["S", "Q", "A"]),
        ({"question": "Q", "choices": ["x", "y"], "answer": "B"}, ["Q\nA. x\nB. y", "B"]),
        ({"question": ["Q", "R"], "answer": ["A", "B"], "user": "bob"}, ["Q", "A", "R", "B"]),
        ({"prompt": json.dumps(TALK[:1]), "completion": str(TALK[1:])}, ["Q", "A"]),
        (
            llava(
                [{"type": "image", "index": 1}, {"type": "image", "index": 0}], "A", images=["a.png", "b.png"]
            ),
            ["<image>\n<image>", "A", "b.png", "a.png"],
        ),
        ({"instruction": "Do", "question": "Q", "output": "A", "tools": "[]"}, ["Do\nQ", "A"]),
        (
            {"prompt": [*TALK, turn("user", "R")], "completion": [turn("assistant", "B")]},
            ["Q", "[A]", "R", "B"],
        ),
        ({"conversation": [{"system": "S", "input": "Q", "output": "A"}]}, ["S", "Q", "A"]),
        (
            {"messages": [*TALK[:1], turn("assistant", "X", train=False), *TALK], "system": "S"},
            ["S", "Q", "[X]", "Q", "A"],
        ),
        (
            {"messages": [turn("user", "Q", weight=0), turn("assistant", "A", weight=1.0)], "weight": 1},
            ["Q", "A"],
        ),
        ({"messages": [turn("user", "Q", images=["a.png"]), TALK[1]]}, ["<image>\nQ", "A", "a.png"]),
        (
            {"messages": TALK, "id": "b.png", "image": "a.png", "coco_url": "http://a/b.png"},
            ["<image>\nQ", "A", "a.png"],
        ),
        (
            {"question": "<image 2> or <image 1>?", "answer": "A", "image_1": "a.png", "image_2": "b.png"},
            ["<image> or <image>?", "A", "b.png", "a.png"],
        ),
        (
            llava("What does <img>alt</img> or <image1> mean?", "A"),
            ["What does <img>alt</img> or <image1> mean?", "A"],
        ),
    ],
)
def test_it_is_honoured(parse, row, expected):
    assert parse(row) == expected


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"photo": "a.png"}, "--columns image=photo"),
        ({"image": "a.png", "second": "b.png"}, "'second'"),
        ({"image_id": 139}, "'image_id'"),
        ({"meta": {"path": [], "pictures": ["a.png"]}}, "'meta'"),
        ({"split": "test"}, "'split'"),
        ({"label": -1}, "'label'"),
        ({"messages": None, "question": "Q", "answer": ["cat", "kitty"]}, "2 answers to one question"),
        ({"messages": None, "question": "Q", "choices": ["x", "y"], "answer": 1}, "'choices'"),
        ({"messages": None, "query": "R", "response": "", "history": [["Q", "A"]]}, "no answer"),
        ({"messages": [turn("user", "<video>What?"), TALK[1]]}, "placeholder <video>"),
        ({"clip": "a.mp4"}, "'clip'"),
        ({"rejected_response": "B"}, "'rejected_response'"),
        ({"label": "False"}, "'label'"),
        ({"weight": 0.5}, "'weight'"),
        ({"loss_mask": [0, 1]}, "'loss_mask'"),
        ({"earlier": TALK}, "'earlier'"),
        ({"messages": [TALK[0], turn("assistant", "A", weight=0.5)]}, "'weight'"),
        ({"messages": [turn("user", "Q", loss=True), TALK[1]]}, "'loss'"),
        ({"messages": [TALK[0], turn("assistant", "A", loss=False)]}, "loss flags"),
        ({"messages": [TALK[0], turn("assistant", None, function_call={"name": "f"})]}, "'function_call'"),
        ({"messages": [*TALK, turn("tool", "4"), TALK[1]]}, "'tool'"),
        ({"messages": [turn("user", [{"type": "video", "video": "a"}]), TALK[1]]}, "'video'"),
        (
            {"messages": [turn("user", [{"type": "image", "image": "a.png"}]), TALK[1]], "images": ["b.png"]},
            "other images",
        ),
    ],
)
def test_it_refuses_its_row_by_name(parse, fields, named):
    refusal = parse({"messages": TALK} | fields)
    assert isinstance(refusal, str) and named in refusal


def test_columns_map_any_table(parse):
    row = {"Frage": "Q", "Hinweis": "H", "Antwort": "A", "Bild": "a.png", "Rolle": "S", "video": "v"}
    assert "its fields are Frage, Hinweis, Antwort" in parse(row) and "--columns question=" in parse(row)
    mapping = "question=Frage,question=Hinweis", "answer=Antwort", "image=Bild", "system=Rolle"
    assert "'video'" in parse(row, *mapping)
    assert parse(row, *mapping, "ignore=video") == ["S", "<image>\nQ\nH", "A", "a.png"]
    preference = {"prompt": TALK[:1], "chosen": TALK, "rejected": [turn("assistant", "B")]}
    assert parse(preference, "answer=chosen", "ignore=rejected") == ["Q", "A"]
    with pytest.raises(UserError, match="names systen, which no row has"):
        parse(row, "system=systen")


def test_other_fields_are_counted(make_data, tmp_path):
    rows = [
        {"messages": [TALK[0], TALK[1] | {"thinking": "hm"}], "id": 1, "topic": "x"},
        llava("Q", "A", topic="y"),
    ]
    assert report(make_data(write_lines(tmp_path / "a.jsonl", rows)))["unused_fields"] == {
        "topic": 2,
        "thinking": 1,
    }


def test_a_class_is_answered_by_its_name(make_data, tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    table = pa.Table.from_pylist([{"image": {"bytes": encoded(noise(0))}, "label": 1}])
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, tmp_path / "a.parquet")
    assert answer(open_corpus(make_data(tmp_path, columns=["answer=label"])), 0) == "dog"


@pytest.mark.parametrize(
    "row",
    [
        '"Doc"',
        {"messages": [turn("assistant", "Doc")]},
        {"conversation": [{"system": "", "input": "", "output": "Doc"}]},
    ],
)
def test_other_trainers_plain_text(tmp_path, row):
    assert read_records([write_lines(tmp_path / "a.jsonl", [row])])[0][1] == Document("Doc")


def test_a_tsv_file_may_quote_or_not(tmp_path):
    lines = [
        "question\tanswer",
        '"Hello\tA',
        '"Hamlet" is by whom?\t5"',
        '"Say ""hi"""\t"two',
        'lines"',
        "Q\tA",
    ]
    texts = [
        [text for _, text in record.messages]
        for _, record in read_records([write_lines(tmp_path / "a.tsv", lines)])
    ]
    assert texts == [['"Hello', "A"], ['"Hamlet" is by whom?', '5"'], ['Say "hi"', "two\nlines"], ["Q", "A"]]
