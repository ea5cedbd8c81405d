"""A run stores its frozen weights once, and yet each of its checkpoints is whole alone."""

import errno
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from hive_mega.checkpoint import saver
from hive_mega.checkpoint.format import (
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_folder,
    link_array,
    list_checkpoints,
    write_array,
)
from tests.support.jobs import AtStep, die, flip_bit, saved_steps, train
from tests.support.world import read_arrays

SETTINGS = {"train.lora_rank": 2, "train.steps": 3, "checkpoint.every": 1, "checkpoint.keep": 2}
FROZEN = "weights/core.0.mlp.fc.weight/c.0.0"


@pytest.fixture(scope="module")
def three_steps(world, tmp_path_factory):
    run = tmp_path_factory.mktemp("frozen")
    assert "cannot share" not in train(world, run, 2, SETTINGS).succeeded().text
    return run


@pytest.fixture
def run(three_steps, tmp_path):
    """A copy that keeps the links."""
    subprocess.run(["cp", "-a", three_steps, tmp_path / "run"], check=True)
    return tmp_path / "run"


def shared_arrays(first, second):
    files = (file.relative_to(first) for file in first.rglob("*") if file.is_file())
    return {str(file.parent) for file in files if (second / file).samefile(first / file)}


def frozen_arrays(folder):
    weights, moments = (Checkpoint(folder).arrays(kind) for kind in ("weights", "exp_avg"))
    return {f"weights/{name}" for name in weights.keys() - moments.keys()}


def assert_whole(world, folder):
    Checkpoint(folder).verify()
    start, stored = read_arrays(world.init), read_arrays(folder)
    for name in (path.removeprefix("weights/") for path in frozen_arrays(folder)):
        assert stored[name].equal(start[name]), name


def test_frozen_weights_and_no_others_are_shared_and_outlive_the_checkpoint_that_wrote_them(world, run):
    assert saved_steps(run) == [2, 3]
    second, third = list_checkpoints(run)
    assert shared_arrays(second, third) == frozen_arrays(third) > {str(Path(FROZEN).parent)}
    moved = third.rename(run.parent / "alone")
    shutil.rmtree(run)
    assert_whole(world, moved)


def test_a_damaged_file_is_found_and_not_handed_on(world, run):
    """It happens to the file while the job has the weights in memory, after it resumed on another layout."""
    damage = AtStep(4, partial(flip_bit, checkpoint_folder(run, 3) / FROZEN, 100))
    job = train(world, run, 1, SETTINGS | {"train.steps": 4}, [damage]).succeeded()
    assert "weights/core.0.mlp.fc.weight is damaged; they are written again" in job.text
    third, fourth = list_checkpoints(run)
    assert shared_arrays(third, fourth) == frozen_arrays(fourth) - {str(Path(FROZEN).parent)}
    assert_whole(world, fourth)
    with pytest.raises(DamagedCheckpoint):
        Checkpoint(third).verify()
    shutil.copyfile(fourth / FROZEN, third / FROZEN)
    assert_whole(world, third)


def lack_hard_links():
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    Path.hardlink_to = refuse


def test_a_branch_shares_nothing_with_its_parent_and_needs_no_hard_links(world, run, tmp_path):
    parent, branch = checkpoint_folder(run, 2), tmp_path / "branch"
    settings = SETTINGS | {"run.branch_from": parent, "train.steps": 4}
    job = train(world, branch, 1, settings, [lack_hard_links]).succeeded()
    assert [line for line in job.text.splitlines() if "cannot share" in line] == [
        f"cannot share frozen weights with {checkpoint_folder(branch, 3)}: Operation not permitted; "
        "they are written again"
    ]
    shutil.rmtree(run)
    for folder in list_checkpoints(branch):
        assert_whole(world, folder)


def die_after_linking():
    saver.Checkpointer._write_arrays = lambda *_: die()


@pytest.mark.long
def test_a_kill_in_the_middle_of_a_save_loses_nothing_in_stage_1_either(world, tmp_path):
    settings = {"train.parts": "connectors", "train.steps": 4, "checkpoint.every": 1, "checkpoint.keep": 1}
    train(world, tmp_path / "unbroken", 2, settings).succeeded()
    run = tmp_path / "run"
    assert any(train(world, run, 2, settings, [AtStep(3, die_after_linking, between_saves=True)]).codes)
    assert (checkpoint_folder(run, 2) / FROZEN).stat().st_nlink == 2
    train(world, run, 2, settings).succeeded()
    assert_whole(world, checkpoint_folder(run, 4))
    torch.testing.assert_close(read_arrays(run), read_arrays(tmp_path / "unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(5,), (1, 3, 2), (1031, 1025)])
def test_only_a_sound_array_is_linked_and_writing_never_goes_through_a_link(tmp_path, shape):
    values = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    write_array(tmp_path / "old", "w", values)
    [file] = (tmp_path / "old" / "w").iterdir()
    sound = file.read_bytes()
    link_array(tmp_path / "old", tmp_path / "new", "w", shape)
    assert file.stat().st_nlink == 2
    write_array(tmp_path / "new", "w", values + 1)
    assert file.read_bytes() == sound
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in (0, len(sound) // 2, -10)]
    for number, content in enumerate([*flipped, sound[:-1], sound + b"\0", b""]):
        file.write_bytes(content)
        with pytest.raises(OSError, match="damaged"):
            link_array(tmp_path / "old", tmp_path / str(number), "w", shape)
