"""Plain text is wholly supervised, and loses no character."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Theirs
from tokenizers import models, pre_tokenizers

from hive_mega.data.encoding.tokenizer import Tokenizer
from tests.data.examples import ENCODING, answer, llava, open_corpus, report, write_lines

LINES = [f"Zeile {number}:  日本語 <image> é\n\n" for number in range(200)]


@pytest.mark.parametrize("name", ["book.txt", "rows.jsonl"])
def test_a_long_document_is_split_and_not_cut(make_data, tmp_path, monkeypatch, name):
    monkeypatch.setattr("hive_mega.data.reading.containers.TEXT_BLOCK", 2000)
    text = "".join(LINES)
    (tmp_path / name).write_text(text if name == "book.txt" else json.dumps({"text": text, "url": "a"}))
    write_lines(tmp_path / "talk.jsonl", [llava("?", "talk")])
    data = make_data(tmp_path)
    corpus, counts = open_corpus(data), report(data)
    documents = [index for index in range(len(corpus)) if answer(corpus, index) != "talk"]
    assert len(documents) == len(corpus) - 1 > 10
    assert sorted("".join(answer(corpus, index) for index in documents)) == sorted(text)
    special = corpus.tokenizer.special
    for sample in map(corpus.__getitem__, documents):
        assert len(sample.input_ids) <= ENCODING.max_tokens and sample.supervised[1:].all()
        assert sample.input_ids[0] == special.begin_text and corpus.tokenizer.decode(sample.input_ids) in text
    assert sum(corpus[index].input_ids[-1] == special.end_text for index in documents) == 1
    assert counts["read"] + counts["split"] == counts["written"] and not counts["cut"]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text(), max_size=5), st.text())
@example(["日本語"], "日 本")
@example(["▁a ▅\0\t\r"] * 3, "▁ a▁▁\0\r\n\t \ufeff\ufffd e\u0301 यह")
def test_a_tokenizer_that_we_train_loses_no_character(texts, other):
    tokenizer = Tokenizer.train(["user", *texts])
    for text in (*texts, other):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_huginns_tokenizer_keeps_marks_and_all_other_ids(real_data):
    ours = Tokenizer.load(real_data / "huginn-0125")
    theirs = Theirs.from_file(str(real_data / "huginn-0125" / "tokenizer.json"))
    for text in ("यह लाल है", "สี่เหลี่ยม", "Un carre\u0301 ❤\ufe0f"):
        assert ours.decode(ours.encode(text)) == text
    for row in json.loads((real_data / "chartqa_owid" / "train.json").read_bytes()):
        text = "\n\n  ".join(turn["value"] for turn in row["conversations"])
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False).ids


def test_rows_that_another_tokenizer_damages_are_counted(make_data, tmp_path):
    words = Theirs(models.BPE({letter: n for n, letter in enumerate("abcusrHginyetm?!")}, []))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    rows = write_lines(tmp_path / "rows.jsonl", [llava("?", "abc"), llava("?", "aéc")])
    assert report(make_data(rows, tokenizer=tmp_path / "tokenizer.json"))["characters_lost"] == 1
