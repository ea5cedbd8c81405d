"""What a person watching a run gets to see."""

import json
import logging
import re

import numpy as np
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hive_mega.config import Config, load_config
from hive_mega.job.run_folder import RunFolder
from hive_mega.train.logging.monitor import Monitor
from tests.support.jobs import column
from tests.support.world import read_metrics

STEP_LINE = (
    r"step (\d+)/12 \| loss [\d.]+ \| [\d,]+ tokens/s \| \S+ TFLOP/s per rank \| [\d.]+ GiB \| ETA [\d:]+"
)


def plotted(run, tag):
    return [
        (event.step, event.value)
        for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars(tag)
    ]


def test_a_log_has_plain_lines_from_one_rank(unbroken_job):
    run, job = unbroken_job
    introduction, *steps, validation, last = job.outputs[0].splitlines()
    assert "DP2 x TP1 x PP1" in introduction and last == f"finished: {run}"
    assert [re.fullmatch(STEP_LINE, line)[1] for line in steps] == ["1", "5", "10", "12"]
    assert validation.startswith("step 12 | validation at depth 2 | loss")
    assert job.outputs[1] == ""


def test_metrics_split_each_steps_time(unbroken):
    assert column(unbroken, "step") == list(range(1, 13))
    for line in read_metrics(unbroken):
        assert {"loss", "grad_norm", "tokens", "tokens_per_s"} <= line.keys()
        assert {"data", "compute", "communication", "waiting"} <= line["seconds"].keys()
        assert 0 < sum(line["seconds"].values()) <= line["step_seconds"]


def test_tensorboard_has_the_metrics(unbroken):
    assert [value for _, value in plotted(unbroken, "loss")] == pytest.approx(column(unbroken, "loss"))
    assert [step for step, _ in plotted(unbroken, "valid_loss/2")] == [12]


def test_the_saved_settings_are_whole_and_can_be_given_back(unbroken):
    saved = Config.model_validate(yaml.safe_load((unbroken / "config.yaml").read_text()))
    assert saved.train.steps == 12 and saved.model.backbone.width == 80
    assert load_config("paper", 1, unbroken / "config.yaml") == saved


def monitor_again(run, config, done):
    """Records the steps after `done` anew, with a loss of 1."""
    lines, folder = read_metrics(run)[done:], RunFolder(run)
    folder.begin(record := folder.record(), config, folder.metrics_up_to(done))
    monitor = Monitor(folder, record.id, config, done, np.ones(12))
    for line in lines:
        monitor.record(line | {"loss": 1.0})
    monitor.close()


def test_steps_taken_again_replace_the_lost_ones(world, unbroken, interrupted):
    monitor_again(interrupted, world.config(), done=9)
    losses = [*column(unbroken, "loss")[:9], 1, 1, 1]
    assert column(interrupted, "loss") == losses
    assert [value for _, value in plotted(interrupted, "loss")] == pytest.approx(losses)
    assert not (interrupted / "wandb").exists()


def test_the_log_has_the_ramps_time_left_and_says_when_the_loop_is_idle(world, unbroken, tmp_path, caplog):
    caplog.set_level(logging.INFO, "hive_mega")
    monitor = Monitor(RunFolder(tmp_path), "id", world.config(), 0, np.array([1, 4, 10]))
    for step, without_state in ((1, 2.5), (2, 2.01)):
        loop = {"depth": 6, "loss": 2.0, "loss_without": {"state": without_state, "cue_1": 2.25}}
        monitor.record(read_metrics(unbroken)[step - 1] | {"step_seconds": 3 * step**2, "loop": loop})
    monitor.close()
    first, used, idle, warning = caplog.messages
    assert first.endswith("ETA 00:42") and used.endswith("without: state +0.5000, cue 1 +0.2500")
    assert "state +0.0100" in idle and warning.startswith("step 2 | the loop is not in use")


def test_weights_and_biases_logs_under_the_runs_own_id(world, interrupted, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    try:
        monitor_again(interrupted, world.config(3, {"run.wandb": "hive"}), done=9)
    finally:
        wandb.teardown()
    [record] = interrupted.glob("wandb/offline-run-*/*.wandb")
    assert record.stem == f"run-{json.loads((interrupted / 'run.json').read_text())['id']}"
    assert record.read_bytes().count(b"tokens_per_s") >= 3
