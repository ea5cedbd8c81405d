"""The demo and the smoke test, as users start them, at a size that only proves that they run."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hive_mega.demo.scenes import best_blind_accuracy
from tests.support.world import read_metrics

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def results(folder):
    """Side by side, since each mostly imports libraries on one core."""
    one_test = "tests/test_kernels.py::test_in_fp8_a_token_does_not_depend_on_its_neighbours"
    commands = {
        "demo": ("-m", "hive_mega", "demo", "--scale", 0.01),
        "smoke test": (ROOT / "examples" / "smoke_test.py", "--tests", one_test),
    }
    with ThreadPoolExecutor() as pool:
        return {name: pool.submit(python, *command, cwd=folder) for name, command in commands.items()}


def test_the_demo_goes_from_nothing_to_an_answer_under_the_current_folder(results, folder):
    result = results["demo"].result()
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"Held-out questions: [\d.]+% right", result.stdout)
    losses = [read_metrics(folder / "hive-demo" / f"stage{stage}")[0]["loss"] for stage in (1, 3)]
    assert losses[1] < losses[0] - 0.3, "stage 3 starts from what the others learned"


def test_the_demo_does_not_mix_two_scales(results, folder):
    assert "was made with other arguments" in python("-m", "hive_mega", "demo", cwd=folder).stderr


def test_the_demo_leaves_a_folder_of_the_users_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    result = python("-m", "hive_mega", "demo", "--output", tmp_path, cwd=tmp_path)
    assert "already exists" in result.stderr and [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_blind_guess_takes_each_questions_commonest_answer():
    assert best_blind_accuracy([("a", "x"), ("a", "x"), ("a", "y"), ("b", "z")]) == 0.75


def test_the_smoke_test_rehearses_on_a_cpu(results):
    result = results["smoke test"].result()
    assert result.returncode == 0, result.stdout + result.stderr
    tests, compared, *others = [re.split(r"\s{2,}", line) for line in result.stdout.splitlines()[-4:]]
    assert [row[1] for row in (tests, compared, *others)] == ["ok"] * 4
    assert float(compared[-2]) > 0, "the baselines ran"
