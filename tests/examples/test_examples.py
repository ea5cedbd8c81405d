"""The demo and the smoke test, as users start them, at a size that only proves that they run."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from examples.smoke_test import faults_in
from hive_mega.demo.scenes import best_blind_accuracy
from tests.support.world import read_metrics

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def results(folder):
    """Side by side, since each mostly imports libraries on one core."""
    one_test = "tests/kernels/test_kernels.py::test_in_fp8_a_token_does_not_depend_on_its_neighbours"
    commands = {
        "demo": ("-m", "hive_mega", "demo", "--scale", 0.03),
        "smoke test": (ROOT / "examples" / "smoke_test.py", "--rehearse", "--tests", one_test),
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


def test_the_smoke_test_rehearses_on_a_cpu(results, folder):
    result = results["smoke test"].result()
    assert result.returncode == 0 and "says nothing about a GPU" in result.stdout, (
        result.stdout + result.stderr
    )
    report = json.loads((folder / "hive-smoke-test.json").read_bytes())
    assert report["passed"] and report["rehearsal"] and report["machine"]["packages"]["torch"]
    _, compared, *others = report["checks"]
    assert compared["figures"]["speedup"] > 0, "the baselines ran"
    assert [each["figures"]["hive_mega"]["estimated_compute_tflops"] > 0 for each in others] == [True] * 2


def test_the_smoke_test_stops_where_torch_sees_no_gpu(tmp_path):
    result = python(ROOT / "examples" / "smoke_test.py", cwd=tmp_path)
    assert result.returncode == 1 and not any(tmp_path.iterdir())
    assert re.fullmatch(r"error: torch sees no GPU: .+ add --rehearse\n", result.stderr)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"loss": 0.0}, "its loss is 0.0"),
        ({"grad_norm": float("nan")}, "norm nan"),
        ({"recompilations": 2}, "compiled 2 graphs"),
        ({"compute_tflops": 400}, "50% of the estimated rate"),
    ],
)
def test_the_smoke_test_fails_a_run_that_is_wrong_or_slow(change, fault):
    sound = {
        "loss": 11,
        "grad_norm": 3,
        "recompilations": 0,
        "compute_tflops": 700,
        "estimated_compute_tflops": 800,
    }
    assert faults_in({"device": "NVIDIA H100 80GB HBM3", "hive_mega": sound}) == []
    [found] = faults_in({"device": "NVIDIA H100 80GB HBM3", "hive_mega": sound | change})
    assert fault in found
