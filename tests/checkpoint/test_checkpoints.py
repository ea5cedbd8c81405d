"""The checkpoint's format, and what happens to it on a bad day."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
import zarr

from hive_mega.checkpoint import format as checkpoint
from hive_mega.checkpoint import saver
from hive_mega.checkpoint.format import KINDS, Checkpoint, DamagedCheckpoint, checkpoint_folder
from hive_mega.cluster.host_memory import available_memory
from hive_mega.config import ModelConfig, load_config
from hive_mega.errors import UserError
from hive_mega.model.hive import HiveModel
from hive_mega.train.packed_pass import PackedPass
from hive_mega.train.step import Trainer
from tests.support.jobs import (
    AtStep,
    assert_equals_unbroken,
    column,
    flip_bit,
    limit_file_size,
    own_rank,
    saved_steps,
    train,
)
from tests.support.world import read_arrays, read_metrics

CHUNK = "exp_avg/core.0.mlp.fc.weight/c.0.0"


@pytest.mark.parametrize("shape", [(5,), (1, 3, 2), (1031, 1025), (2, 2**20 + 1)])
def test_stock_zarr_reads_what_is_written(unbroken, tmp_path, shape):
    values = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    checkpoint.write_array(tmp_path, "weights/w", values)
    checkpoint.write_index(tmp_path, Checkpoint(checkpoint_folder(unbroken, 12)).record, {"weights/w": shape})
    np.testing.assert_array_equal(zarr.open_group(tmp_path, mode="r")["weights/w"][...], values)
    rows = slice(shape[0] // 2, None)
    np.testing.assert_array_equal(Checkpoint(tmp_path).arrays("weights")["w"].read(rows), values[rows])


def test_stock_zarr_finds_every_array_of_a_runs_checkpoint(unbroken):
    folder = checkpoint_folder(unbroken, 12)
    group = zarr.open_group(folder, mode="r")
    for kind in KINDS:
        arrays = Checkpoint(folder).arrays(kind)
        assert sorted(group[kind].array_keys()) == sorted(arrays) != []
        np.testing.assert_array_equal(
            group[f"{kind}/final_norm.weight"][:8], arrays["final_norm.weight"].read(slice(8))
        )


def test_the_papers_model_takes_under_2000_files(world, unbroken):
    def arrays(config):
        return len(KINDS) * len(list(HiveModel.on_meta(config).parameters()))

    files = sum(path.is_file() for path in checkpoint_folder(unbroken, 12).rglob("*"))
    paper = load_config("paper", 3).model
    assert (
        files - arrays(world.model) + arrays(ModelConfig(backbone=paper.backbone, vision=paper.vision)) < 2000
    )


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (CHUNK, partial(flip_bit, position=100)),
        (CHUNK, partial(flip_bit, position=-10)),
        (CHUNK, lambda file: file.write_bytes(file.read_bytes()[:-1])),
        (CHUNK, lambda file: file.unlink()),
        ("zarr.json", partial(flip_bit, position=90)),
        ("tokenizer.model", partial(flip_bit, position=90)),
        ("manifest.json", lambda file: file.write_bytes(b"")),
    ],
)
def test_any_damage_is_found(unbroken, tmp_path, name, damage):
    folder = shutil.copytree(checkpoint_folder(unbroken, 12), tmp_path / "copy")
    damage(folder / name)
    with pytest.raises(DamagedCheckpoint):
        Checkpoint(folder).verify()


def test_only_the_newest_are_kept(unbroken):
    assert sorted(path.name for path in (unbroken / "checkpoints").iterdir()) == [
        f"step-{step:08d}" for step in (6, 9, 12)
    ]


def test_damaged_checkpoints_are_reported_and_an_earlier_one_used(world, unbroken, finished):
    flip_bit(checkpoint_folder(finished, 12) / CHUNK, 100)
    (checkpoint_folder(finished, 9) / CHUNK).write_bytes(b"")
    job = train(world, finished, 2).succeeded()
    assert "step-00000012 is damaged" in job.text and "step-00000009 is damaged" in job.text
    assert "resuming after step 6" in job.text and len(list(finished.glob("checkpoints/*.damaged-*"))) == 2
    assert_equals_unbroken(world, finished, unbroken)


def test_a_run_whose_checkpoints_are_all_damaged_is_left_alone(world, interrupted):
    for step in (6, 9):
        (checkpoint_folder(interrupted, step) / CHUNK).unlink()
    assert "no earlier one" in train(world, interrupted).refusal()
    assert saved_steps(interrupted) == [6, 9] and len(read_metrics(interrupted)) == 12


def have_no_memory_to_spare():
    saver.available_memory = lambda: 0
    saver.Checkpointer._take_snapshot = None


def test_saving_by_minutes_without_spare_memory_keeps_the_final_one(world, finished):
    settings = {"train.steps": 15, "checkpoint.minutes": 1e-9, "checkpoint.keep": 2}
    job = train(world, finished, 2, settings, [have_no_memory_to_spare]).succeeded()
    assert saved_steps(finished) == [12, 14, 15] and "train.steps changes from 12 to 15" in job.text


def test_a_full_disk_is_one_line_and_harms_no_checkpoint(world, interrupted):
    plant = AtStep(10, partial(limit_file_size, 50_000), rank=1)
    job = train(world, interrupted, 2, {"checkpoint.every": 1, "checkpoint.keep": 1}, [plant])
    assert "step-00000010" in job.refusal() and "earlier checkpoints are intact" in job.refusal()
    assert len(list((interrupted / "checkpoints").iterdir())) == 2
    for step in (6, 9):
        Checkpoint(checkpoint_folder(interrupted, step)).verify()


def poison(step, rank):
    """From that step on, all that this rank computes is NaN, except in the step after it."""
    take_step, run_segment = Trainer.step, PackedPass.run

    def poisoned_step(trainer, work, lr):
        factor = torch.nan if own_rank() == rank and step <= work.step != step + 1 else 1
        PackedPass.run = lambda *arguments: [output * factor for output in run_segment(*arguments)]
        figures = take_step(trainer, work, lr)
        PackedPass.run = run_segment
        return figures

    Trainer.step = poisoned_step


def test_non_finite_steps_are_skipped_and_several_stop_the_run(world, interrupted):
    settings = {"parallel.pipeline": 2, "train.max_skips": 2, "train.steps": 20}
    job = train(world, interrupted, 2, settings, [partial(poison, 10, rank=1)])
    assert "steps 12 to 13 were not finite" in job.refusal()
    lines, order = read_metrics(interrupted), world.corpus.order(0)
    assert {line["step"]: line["skipped_samples"] for line in lines if line["grad_norm"] is None} == {
        step: order.ids(2 * step - 2, 2).tolist() for step in (10, 12, 13)
    }
    assert saved_steps(interrupted)[-1] == 11
    assert Checkpoint(checkpoint_folder(interrupted, 11)).record.updates == 10
    assert all(array.isfinite().all() for array in read_arrays(interrupted).values())
    assert "NaN" not in (interrupted / "metrics.jsonl").read_text()


@pytest.mark.parametrize(
    ("settings", "plants", "reason"),
    [
        ({"train.lr": 1e9, "train.steps": 5}, [], "has diverged"),
        ({"train.lr": 1e9, "train.steps": 1}, [], "has diverged"),
        ({"train.lr": 30, "train.steps": 3}, [], "has diverged"),
        ({"train.lr": 1e3, "train.steps": 3, "train.parts": "connectors"}, [], "weights have grown"),
        ({"train.steps": 1}, [partial(poison, 1, rank=0)], "no step was finite"),
    ],
)
def test_a_run_that_ends_without_a_model_is_neither_finished_nor_saved(
    world, tmp_path, settings, plants, reason
):
    assert reason in train(world, tmp_path, 1, settings, plants).refusal()
    assert not saved_steps(tmp_path) and not (tmp_path / "finished").exists()


def test_a_diverged_run_is_not_taken_for_a_model(world, interrupted):
    assert "has diverged" in train(world, interrupted, 2, {"train.lr": 1e9, "checkpoint.every": 1}).refusal()
    assert saved_steps(interrupted) == [6, 9, 10]
    with pytest.raises(UserError, match=r"has diverged.*step-00000009"):
        HiveModel.from_pretrained(interrupted)


def test_a_skipped_step_changes_nothing(world, interrupted):
    def state():
        return {kind: read_arrays(interrupted, kind) for kind in KINDS}

    before, settings = state(), {"train.steps": 10, "precision": "bf16"}
    job = train(world, interrupted, 2, settings, [partial(poison, 10, rank=1)]).succeeded()
    assert "with 1 of its steps skipped" in job.text
    assert column(interrupted, "step")[-1] == saved_steps(interrupted)[-1] == 10
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("line", "mount", "limit", "used"),
    [
        ("0::/job/step", "", "memory.max", "anon"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_snapshot_respects_the_jobs_memory_limit(tmp_path, line, mount, limit, used):
    (tmp_path / "cgroup").write_text(f"2:cpu:/other\n{line}\n")
    for group, value in (("job", "1000"), ("job/step", "max")):
        (tmp_path / mount / group).mkdir(parents=True)
        (tmp_path / mount / group / limit).write_text(f"{value}\n")
        (tmp_path / mount / group / "memory.stat").write_text(f"file 500\n{used} 300\n")
    assert available_memory(tmp_path / "cgroup", tmp_path) == 700
