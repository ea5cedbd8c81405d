"""Preprocessing and evaluation from Python, and all three entries under a launcher."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hive_mega import Decoding, Generator, UserError, run_evaluation, run_preprocessing
from hive_mega.eval import quiz
from tests.support.ranks import free_port


def test_a_program_without_a_guard_does_everything_twice_under_torchrun(world, tmp_path):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher, program = Path(sys.executable).with_name("torchrun"), Path(__file__).with_name("program.py")
    job = subprocess.run(
        [launcher, *options, program, world.folder, tmp_path], capture_output=True, text=True
    )
    assert job.returncode == 0 and "Warning" not in job.stderr, job.stderr
    assert job.stdout.count("finished: ") == 2
    for rank in range(2):
        assert json.loads((tmp_path / f"rank{rank}.json").read_text()) == [24, [1, 2], 2]


def test_preprocessing_fits_the_weights_that_a_recipe_file_names(world, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"model.init: {world.init}\ndata: {{max_tiles: 4, max_tokens: 512}}")
    inputs = [(world.folder / "conversations.json", world.folder)]
    report = run_preprocessing(
        tmp_path / "mine.yaml", 3, input=inputs, output=tmp_path / "a", workers=np.int8(1)
    )
    assert report == json.loads((tmp_path / "a" / "report.json").read_text())
    assert report["tokens"] == json.loads((world.data / "report.json").read_text())["tokens"]


def test_evaluation_returns_its_report_and_encodes_each_question_once(world, tmp_path, monkeypatch):
    calls, encode = [], quiz.stored_prompt
    monkeypatch.setattr(quiz, "stored_prompt", lambda *given: calls.append(given) or encode(*given))
    options = {"input": world.folder / "conversations.json", "limit": 2, "json": tmp_path / "a.json"}
    results = run_evaluation(world.init, depths=np.array([1, 2]), **options)
    assert json.loads(json.dumps(results)) == json.loads((tmp_path / "a.json").read_text())["results"]
    assert [each["depth"] for each in results] == [1, 2] and len(calls) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inptu": "a"}, "did you mean 'input'"),
        ({}, "either input or tasks"),
        ({"input": "a", "limit": 0}, "limit=0"),
        ({"input": "a", "limit": True}, "limit=True"),
        ({"input": "a", "depths": [0]}, "depth=0"),
        ({"input": ""}, "^input="),
        ({"input": "/no/such/file"}, "does not exist"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        run_evaluation("no-model", **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"dept": 2}, "did you mean 'depth'"), ({"depth": True}, "depth=True"), ({"top_p": 0}, "top_p=0")],
)
def test_decoding_is_checked_as_other_options_are(settings, message):
    with pytest.raises(UserError, match=message):
        Decoding.checked(**settings)


@pytest.mark.parametrize("option", ["max_tiles=1000000", "batch_size=0", "precision=fp16"])
def test_a_generators_bad_option_is_refused_before_its_model_opens(option):
    with pytest.raises(UserError, match=f"^{option}: "):
        Generator.from_pretrained("no-model", **dict([option.split("=")]))


def test_an_image_folder_that_no_input_would_use_is_refused(tmp_path):
    with pytest.raises(UserError, match="would go unused"):
        run_preprocessing("tiny", 3, input=[("a.json", tmp_path)], images=tmp_path, output=tmp_path / "data")
