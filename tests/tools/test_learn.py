"""The race to one held-out loss."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.curves import NEVER, Point, reaching

SCRIPT = Path(__file__).parents[2] / "tools" / "benchmark.py"


def test_a_target_is_reached_between_the_first_two_validations_around_it():
    curve = [Point(loss, 10 * i, 2 * i, i) for i, loss in enumerate([4, 3, 1, 2.5, 0.5], 1)]
    assert reaching(curve, 2) == (2, 25, 5, 2.5)
    assert reaching(curve, 5) == curve[0]
    assert reaching(curve, 0.4) == NEVER


@pytest.mark.long
def test_both_sides_get_the_same_trials_on_a_seed_of_their_own(tmp_path):
    options = ["--steps", 8, "--rates", 1e-3, 1e-2, "--seeds", 2, "--ours", "muon", "--also", "ramp"]
    options += ["--output", tmp_path / "race", "--json", tmp_path / "figures.json"]
    subprocess.run([sys.executable, SCRIPT, "learn", *map(str, options)], check=True)
    figures = json.loads((tmp_path / "figures.json").read_bytes())
    runs = [json.loads(file.read_bytes()) for file in (tmp_path / "race").glob("?" * 16 + ".json")]

    def of(optimizer, is_trial):
        own = (run for run in runs if run["settings"]["train.optimizer"] == optimizer)
        return [run for run in own if (run["settings"]["run.seed"] == 0) == is_trial]

    for side, optimizer in (("paper", "torch"), ("ours", "muon")):
        assert sorted(run["settings"]["train.lr"] for run in of(optimizer, True)) == [1e-3, 1e-2]
        assert {run["settings"]["train.lr"] for run in of(optimizer, False)} == {figures[side]["lr"]}
    assert figures["target_loss"] == max(min(run["curve"])[0] for run in of("torch", False))
    assert (list(figures["up_to"]), list(figures["ours_with"])) == (["muon"], ["ramp"])
