"""Going on with a recipe file that has since been moved or edited."""

import os
import shutil

import pytest

from hive_mega import UserError, run_training
from hive_mega.checkpoint.format import checkpoint_folder
from hive_mega.config import Request
from hive_mega.config.recipe import SHIPPED
from hive_mega.job.preparation import prepare_job
from tests.support.ranks import run_ranks
from tests.support.world import SETTINGS


def train_beside_the_weights(world, folder):
    os.chdir(world.folder)
    shape = {key: value for key, value in SETTINGS.items() if key.startswith(("model.", "depth."))}
    given = {"data.train": world.data, "run.dir": folder / "run", "train.steps": 1, "train.global_batch": 2}
    run_training(folder / "mine.yaml", 3, shape | given)


@pytest.fixture(scope="module")
def first_job(world, tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("own"), (SHIPPED / "tiny.yaml").read_text()
    own = f"model.init: {world.init.name}\ntrain.clip: 0.5\nrun.dir: {folder / 'usual'}\n"
    (folder / "mine.yaml").write_text(text + own)
    run_ranks(1, train_beside_the_weights, world, folder)
    return folder


@pytest.fixture
def resume(first_job, tmp_path):
    run = shutil.copytree(first_job / "run", tmp_path / "run")

    def prepared(old="", new="", recipe=tmp_path / "moved.yaml", steps=2):
        (tmp_path / "moved.yaml").write_text((first_job / "mine.yaml").read_text().replace(old, new))
        return prepare_job(Request.parse(recipe, 3, settings={"run.dir": run, "train.steps": steps}), 1)

    return prepared


def test_a_moved_file_changes_nothing_and_what_it_loses_to_is_named(resume, tmp_path):
    job = resume("1.0e-3", "0.001")
    assert [each.setting for each in job.record(1).changes] == ["train.steps", "run.dir"]
    assert job.record(1).recipe == str(tmp_path / "moved.yaml")
    assert any("run's own values count" in note and "train.global_batch" in note for note in job.notes(1))


@pytest.mark.parametrize(
    ("edited", "key", "value"),
    [("train.clip: 2", "clip", 2), ("train.warmup: 0.5", "warmup", 0.5), ("", "clip", 1)],
)
def test_a_changed_added_or_removed_line_takes_effect(resume, edited, key, value):
    job = resume("train.clip: 0.5", edited)
    assert getattr(job.config.train, key) == value
    assert f"train.{key}" in [each.setting for each in job.record(1).changes]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"old": "global_batch: 16", "new": "global_batch: 8"}, "train.global_batch is 2, not 8"),
        ({"old": "model.init: ", "new": "model.init: other-"}, "model.init is"),
        ({"old": "lr: 1.0e-3", "new": "lr: 1", "steps": 1}, "has finished, and its train.lr is 0.001"),
        ({"recipe": "tiny"}, "--recipe is .*mine.yaml, not tiny"),
    ],
)
def test_what_would_make_another_run_is_refused(resume, change, reason):
    with pytest.raises(UserError, match=reason):
        resume(**change)


def test_a_shape_that_the_weights_overrule_is_named(world, first_job, tmp_path):
    settings = {"run.dir": tmp_path, "data.train": world.data, "model.init": world.init}
    job = prepare_job(Request.parse(first_job / "mine.yaml", 3, settings=settings), 1)
    assert any("weights to start from count: model.backbone.width" in note for note in job.notes(0))


def test_a_branch_into_the_recipes_folder_does_not_record_its_parents(first_job):
    settings = {"run.branch_from": checkpoint_folder(first_job / "run", 1), "train.steps": 2}
    job = prepare_job(Request.parse(first_job / "mine.yaml", 3, settings=settings), 1)
    assert job.config.run.dir == str(job.run.path) == str(first_job / "usual")
