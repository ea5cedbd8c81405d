"""A signal to any rank makes all of them save and leave at the same step."""

import signal
import subprocess
from functools import partial

import psutil

from hive_mega.cluster import signals
from tests.support.jobs import AtStep, assert_equals_unbroken, column, lose_reader, saved_steps, train


def signal_rank_and_workers(number):
    """From another process, as a launcher or Slurm does."""
    rank = psutil.Process()
    targets = " ".join(str(process.pid) for process in [*rank.children(), rank])
    subprocess.run(["sh", "-c", f"kill -{int(number)} {targets}"], check=True)


def test_each_signal_stops_the_run_and_the_same_command_continues_it(world, unbroken, tmp_path):
    stops = [
        (2, signal.SIGUSR1, 1),
        (3, signal.SIGTERM, None),
        (5, signal.SIGHUP, None),
        (7, signal.SIGINT, 0),
    ]
    for step, number, rank in stops:
        plant = AtStep(step, partial(signal_rank_and_workers, number), rank)
        job = train(world, tmp_path, 2, {"data.workers": 1}, [plant]).succeeded()
        assert f"stopped after step {step}" in job.outputs[0] and job.outputs[1] == ""
        assert saved_steps(tmp_path)[-1] == column(tmp_path, "step")[-1] == step
        assert not (tmp_path / "finished").exists()
    train(world, tmp_path, 2).succeeded()
    assert column(tmp_path, "loss") == column(unbroken, "loss")
    assert_equals_unbroken(world, tmp_path, unbroken)


def test_a_lost_reader_costs_no_step(world, tmp_path):
    plants = [AtStep(2, lose_reader), AtStep(4, partial(signal.raise_signal, signal.SIGINT))]
    train(world, tmp_path, 2, {"run.log_every": 1}, plants).succeeded()
    assert saved_steps(tmp_path) == [4]


def test_under_nohup_a_hangup_stops_nothing(world, tmp_path):
    nohup = partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    plants = [nohup, AtStep(1, partial(signal.raise_signal, signal.SIGHUP))]
    assert "finished: " in train(world, tmp_path, 1, {"train.steps": 2}, plants).succeeded().text


def press_ctrl_c_twice():
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


def test_a_second_ctrl_c_quits_at_once(world, tmp_path):
    job = train(world, tmp_path, plants=[AtStep(1, press_ctrl_c_twice)])
    assert job.codes == [-signal.SIGINT] and "another Ctrl-C" in job.text and not saved_steps(tmp_path)


def test_a_stop_outlasts_a_call_from_the_callback_and_ends_with_its_own():
    with signals.stopping_gently(speaks=False, may_exit=False):
        with signals.stopping_gently(speaks=False, may_exit=False):
            signals.request_stop()
        assert signals.stop_requested()
    assert not signals.stop_requested()
