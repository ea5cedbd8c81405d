"""What stands when a run goes on, what its record keeps, and the way back to an earlier checkpoint."""

import json
import os
import shutil
from functools import partial

import yaml

from hive_mega.checkpoint.format import checkpoint_folder
from tests.support.jobs import (
    AtStep,
    assert_equals_unbroken,
    column,
    contents,
    die,
    run_job,
    saved_steps,
    train,
)


def go_on(run, *words, ranks=1):
    return run_job(["train", "--recipe", "tiny", "--stage", "3", f"run.dir={run}", *words], ranks)


def changes(run):
    record = json.loads((run / "run.json").read_text())
    return [tuple(each.values()) for each in record["changes"] if each["setting"] != "run.dir"]


def test_settings_that_are_left_out_stand_and_each_change_is_recorded(world, unbroken, interrupted, tmp_path):
    moved = shutil.copytree(world.init, tmp_path / "moved")
    go_on(interrupted, f"model.init={moved}", "parallel.tensor=2", ranks=2).succeeded()
    assert saved_steps(interrupted) == [6, 9, 12]
    assert_equals_unbroken(world, interrupted, unbroken)

    settings = interrupted / "config.yaml"
    settings.write_text(settings.read_text().replace("clip: 0.1", "clip: 0.2"))
    go_on(interrupted, "train.steps=13").succeeded()
    assert changes(interrupted) == [
        (10, "parallel.tensor", 1, 2),
        (13, "train.steps", 12, 13),
        (13, "train.clip", 0.1, 0.2),
        (13, "parallel.tensor", 2, 1),
    ]
    assert yaml.safe_load(settings.read_text())["model"]["init"] == str(world.init)


def test_a_branch_goes_on_from_an_earlier_checkpoint_and_its_parent_loses_nothing(
    unbroken, finished, tmp_path
):
    go_on(finished, "train.steps=13", "train.lr=0.01", "checkpoint.keep=9").succeeded()
    before, start = contents(finished), f"run.branch_from={checkpoint_folder(finished, 6)}"
    go_on(tmp_path / "same", start, ranks=2).succeeded()
    assert column(tmp_path / "same", "loss") == column(unbroken, "loss")
    assert "already finished" in go_on(tmp_path / "same", start).succeeded().text

    go_on(tmp_path / "gentler", start, "train.lr=1e-5").succeeded()
    assert changes(tmp_path / "gentler") == [(7, "checkpoint.keep", 3, 9), (7, "train.lr", 1e-3, 1e-5)]
    assert column(tmp_path / "gentler", "tokens") == column(unbroken, "tokens")
    assert "run.seed is 0" in go_on(tmp_path / "other", start, "run.seed=1").refusal()
    assert contents(finished) == before


def test_weights_that_were_made_anew_under_the_same_name_are_another_start(world, finished, tmp_path):
    settings = {"model.init": finished, "train.steps": 1}
    train(world, tmp_path / "next", 1, settings).succeeded()
    train(world, tmp_path / "unsaved", 1, settings | {"checkpoint.every": 0}).succeeded()
    go_on(finished, "train.steps=13").succeeded()
    assert "holds other weights" in train(world, tmp_path / "next", 1, settings).refusal()
    assert "holds other weights" in go_on(tmp_path / "unsaved", "train.steps=2").refusal()
    assert (
        "has gone on since"
        in train(world, tmp_path / "next", 1, settings | {"train.steps": 2}).succeeded().text
    )
    shutil.rmtree(checkpoint_folder(finished, 12))
    assert (
        "holds other weights" in train(world, tmp_path / "next", 1, settings | {"train.steps": 3}).refusal()
    )


def test_a_run_that_starts_over_keeps_its_settings_through_a_kill_and_another_folder(world, tmp_path):
    settings = {"model.init": world.init.name, "train.steps": 2, "checkpoint.every": 0}
    train(world, tmp_path, 1, settings, [partial(os.chdir, world.folder)]).succeeded()
    first = column(tmp_path, "loss")[0]
    train(world, tmp_path, 1, settings | {"model.init": world.init, "train.steps": 3}, [AtStep(1, die)])
    go_on(tmp_path).succeeded()
    assert column(tmp_path, "step") == [1, 2, 3] and column(tmp_path, "loss")[0] == first


def test_minutes_save_where_steps_do_not(world, tmp_path):
    settings = {"checkpoint.every": 0, "train.steps": 3}
    train(world, tmp_path / "none", 1, settings).succeeded()
    train(world, tmp_path / "timed", 1, settings | {"checkpoint.minutes": 1e-9}).succeeded()
    assert (saved_steps(tmp_path / "none"), saved_steps(tmp_path / "timed")) == ([], [2, 3])
