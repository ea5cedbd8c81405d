"""A folder is read whole and once, and each input finds its own images."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from hive_mega import cli
from hive_mega.errors import UserError
from tests.data.examples import answer, encoded, llava, noise, open_corpus, read_records, report, write_lines


def answers(data):
    corpus = open_corpus(data)
    return sorted(answer(corpus, index) for index in range(len(corpus)))


def test_every_file_is_read_once_or_passed_over_with_its_reason(make_data, tmp_path):
    folder = tmp_path / "set"
    rows = [llava("?", "lines"), llava("?", "more")]
    write_lines(folder / "a.jsonl", rows)
    (folder / "a.json").write_text(json.dumps(rows[::-1]))
    (folder / "b.csv").write_text("question,answer\n?,table\n")
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(json.dumps(llava("?", "packed")).encode()))
    (folder / "0-link.jsonl").symlink_to("a.jsonl")
    for name in ("here", "again"):
        (folder / name).symlink_to(".")
    (folder / "outer").symlink_to(write_lines(tmp_path / "outer" / "c.jsonl", [llava("?", "linked")]).parent)
    for name in ("test/d.jsonl", "sub/val-00000.jsonl", ".hidden.jsonl"):
        write_lines(folder / name, [llava("?", name)])
    for name in ("README.txt", "dataset_info.json", "run.py"):
        (folder / name).write_text("{}")
    data = make_data(folder)
    assert answers(data) == ["lines", "linked", "more", "packed", "table"]
    fates = {
        Path(each["file"]).name: each.get("read") or each["passed_over"][:13]
        for each in report(data)["files"]
    }
    assert fates == {
        **{"a.json": 2, "b.csv": 1, "b.jsonl.gz": 1, "c.jsonl": 1, "a.jsonl": "the same rows"},
        **{"0-link.jsonl": "the same file", "here": "a link back t", "again": "a link back t"},
        **{"d.jsonl": "the test spli", "val-00000.jsonl": "the validatio", ".hidden.jsonl": "hidden"},
        **{"README.txt": "it describes ", "dataset_info.json": "it describes ", "run.py": "not a kind of"},
    }
    assert answers(make_data(folder / "test", folder / "sub")) == ["sub/val-00000.jsonl", "test/d.jsonl"]


def test_notes_and_annotations_are_not_trained_on(make_data, tmp_path):
    write_lines(tmp_path / "train.jsonl", [llava("?", "the row", image="images/a.png")])
    write_lines(tmp_path / "TestData.jsonl", [llava("?", "held out")])
    (tmp_path / "images").mkdir()
    noise(0).save(tmp_path / "images" / "a.png")
    for name in ("images/a.txt", "log.txt", "README.md"):
        (tmp_path / name).write_text("0 0.5 0.5")
    assert answers(make_data(tmp_path)) == answers(make_data(f"{tmp_path}/*.[jm]*")) == ["the row"]
    assert answers(make_data(tmp_path / "images", tmp_path / "log.txt")) == ["0 0.5 0.5"] * 2


def test_testing_takes_the_test_split(tmp_path):
    for split in ("train", "validation", "test"):
        write_lines(tmp_path / f"{split}.jsonl", [llava("?", split)])
    assert [record.messages[1].text for _, record in read_records([tmp_path], for_testing=True)] == ["test"]


def test_images_with_captions_beside_them(make_data, tmp_path):
    (folder := tmp_path / "00000").mkdir()
    for number in range(3):
        noise(number).save(folder / f"{number}.v2.png")
    (folder / "0.v2.png.txt").write_text("first\n")
    (folder / "1.v2.json").write_text('{"caption": "second", "url": "http://a/b.jpg", "width": 24}')
    data = make_data(tmp_path)
    assert answers(data) == ["first", "second"] and sum(report(data)["skipped"].values()) == 1


@pytest.mark.parametrize(
    "words",
    [
        "--input a.jsonl --images A --input b.jsonl --images B.zip",
        "--images A --input a.jsonl --images B.zip --input b.jsonl",
        "--input a.jsonl b.jsonl --images A --images B.zip",
        "--input a.jsonl --images A --input text.jsonl --input b.jsonl --images B.zip",
    ],
)
def test_each_input_has_its_own_images(tokenizer_folder, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    write_lines(Path("text.jsonl"), [llava("?", "0")])
    for name, width in (("a", 12), ("b", 24)):
        Path(name.upper()).mkdir()
        noise(0, width).save(f"{name.upper()}/same.png")
        write_lines(Path(f"{name}.jsonl"), [llava("?", str(width // 12 * 2 - 1), image="same.png")])
    shutil.make_archive("B", "zip", ".", "B")
    options = ["--output", "data", "--tokenizer", str(tokenizer_folder), "--workers", "2"]
    cli.main(["preprocess", "--recipe", "tiny", "--stage", "3", *options, *words.split()])
    corpus = open_corpus("data")
    assert {"1", "3"} <= {*answers("data")}
    assert all(answer(corpus, index) == str(len(corpus[index].tiles)) for index in range(len(corpus)))


def test_a_hub_data_set_is_read_from_the_hubs_cache(make_data, tmp_path, monkeypatch):
    repository = tmp_path / "datasets--someone--scenes"
    snapshot = repository / "snapshots" / ("0" * 40)
    files = {
        "one/train/metadata.csv": b"file_name,text\na.png,one\n",
        "one/train/a.png": encoded(noise(0)),
        "two/train.jsonl": json.dumps(llava("?", "two")).encode(),
        "two/test.jsonl": json.dumps(llava("?", "test")).encode(),
    }
    for folder in ("blobs", "refs"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text("0" * 40)
    for number, (name, content) in enumerate(files.items()):
        (blob := repository / "blobs" / str(number)).write_bytes(content)
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to(blob)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answers(make_data("someone/scenes")) == ["one", "two"]
    assert answers(make_data("someone/scenes/two")) == ["two"]
    with pytest.raises(UserError, match="the hub did not serve it"):
        make_data("someone/other")
