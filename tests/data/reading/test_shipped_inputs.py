"""Small files in the shapes of public data sets and bug reports, each with what it must give."""

import json
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from hive_mega import cli
from tests.data.examples import open_corpus

CASES = sorted((Path(__file__).parents[2] / "reference" / "inputs").iterdir())
REFUSED = ("dpo-last-turn", "swift-grounding", "tool-call-dropped", "lfs-pointer-json")
ROLES = {"Huginn": "assistant"}


def as_expected(sample, tokenizer):
    special, turns = tokenizer.special, []
    ids = sample.input_ids.tolist()
    for start in np.flatnonzero(sample.input_ids == special.begin_header):
        middle, end = ids.index(special.end_header, start), ids.index(special.end_turn, start)
        parts = np.split(ids[middle:end], np.flatnonzero(sample.input_ids[middle:end] == special.image_start))
        role = tokenizer.decode(ids[start:middle])
        text = "<image>".join(map(tokenizer.decode, parts)).strip()
        turns.append(
            {"role": ROLES.get(role, role), "text": text, "supervised": bool(sample.supervised[end])}
        )
    return {"turns": turns, "images": ids.count(special.image_start)}


def canonical(samples):
    return sorted(unicodedata.normalize("NFC", json.dumps(each, ensure_ascii=False)) for each in samples)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_it_gives_what_it_must(case, tokenizer_folder, tmp_path, monkeypatch, capsys, request):
    expected = json.loads((case / "expected.json").read_bytes())
    if "note" in expected:
        tokenizer_folder = request.getfixturevalue("real_data") / "huginn-0125"
    monkeypatch.chdir(case)
    command = ["preprocess", "--recipe", "tiny", "--stage", "3", "--workers", "1", *expected["arguments"]]
    command += ["--tokenizer", str(tokenizer_folder), "--output", str(tmp_path / "data")]
    if case.name in REFUSED:
        [word] = expected.get("message_must_name") or expected["or_message_must_name"]
        with pytest.raises(SystemExit, match=re.escape(word)):
            cli.main(command)
        return
    cli.main(command)
    corpus, printed = open_corpus(tmp_path / "data"), capsys.readouterr().out
    samples = [corpus[index] for index in range(len(corpus))]
    assert canonical(as_expected(each, corpus.tokenizer) for each in samples) == canonical(
        expected["samples"]
    )
    assert all(word in printed for word in expected.get("and_message_must_name", ()))
    if colours := expected.get("corner_and_rest"):
        np.testing.assert_allclose(samples[0].tiles[0][:, [4, -4], [4, -4]].T, colours, atol=8)
    if "first_image" in expected:
        assert samples[0].tiles[0][:, 4, 4].tolist() == [255, 0, 0]
