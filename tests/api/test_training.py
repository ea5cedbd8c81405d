"""`run_training` in a program that goes on afterwards. Each test is many calls in one process."""

import gc
import logging
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine

from hive_mega import UserError, run_training
from tests.cluster.test_watchdog import impatient_in_step_2, throw
from tests.support import jobs
from tests.support import world as small_world
from tests.support.jobs import AtStep, column, hang, own_rank, saved_steps
from tests.support.ranks import run_ranks
from tests.support.world import read_metrics


def train(world, run, on_step=None, more=None):
    paths = {"data.train": world.data, "model.init": world.init, "run.dir": run}
    return run_training(
        "tiny", 3, small_world.SETTINGS | jobs.SETTINGS | paths | (more or {}), on_step=on_step
    )


def at_step(step, action):
    return lambda metrics: metrics["step"] == step and action()


def process_state():
    loggers = [logging.getLogger(name) for name in (None, "hive_mega", "DeepSpeed", "megatron")]
    return {
        "signals": [
            *map(signal.getsignal, signal.valid_signals()),
            signal.pthread_sigmask(signal.SIG_BLOCK, []),
        ],
        "logging": [(each.level, each.propagate, [*each.handlers], [*each.filters]) for each in loggers],
        "python": ([*warnings.filters], dict(os.environ), sys.excepthook, sys.stdout, sys.stderr),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist()),
        "groups": dist.is_initialized(),
        # zarr keeps one event loop and its pool for a process.
        "threads": [each for each in threading.enumerate() if not each.name.startswith(("zarr", "asyncio"))],
        "children": psutil.Process().children(),
    }


def assert_unchanged(before):
    changed = {name: (before[name], now) for name, now in process_state().items() if now != before[name]}
    assert not changed, changed


def survive_faults_on_two_ranks(world, run):
    torch.set_default_dtype(torch.float64)
    before, seen = process_state(), []
    with pytest.raises(UserError, match="did you mean"):
        train(world, run, more={"train.stepz": 1} if own_rank() else None)
    with pytest.raises(FileNotFoundError, match="the callback's"):
        train(world, run, at_step(2, partial(throw, FileNotFoundError(2, "the callback's", "file"))))
    assert saved_steps(run) == [2]
    with pytest.raises(KeyboardInterrupt):
        train(world, run, at_step(4, partial(signal.raise_signal, signal.SIGTERM)))
    assert saved_steps(run) == [2, 4]
    AtStep(6, partial(throw, ValueError("cosmic ray")), rank=1)()
    with pytest.raises(ValueError, match="cosmic ray"):
        train(world, run)
    result = train(world, run, seen.append)
    assert result.metrics == read_metrics(run) and seen == ([] if own_rank() else result.metrics[4:])
    assert_unchanged(before)


def test_two_ranks_go_on_after_each_fault_to_the_commands_numbers(world, unbroken, tmp_path):
    run_ranks(2, survive_faults_on_two_ranks, world, tmp_path)
    for key in ("loss", "grad_norm"):
        assert column(tmp_path, key) == column(unbroken, key)


def survive_faults_alone(world, run):
    signal.signal(signal.SIGTERM, print)
    logging.basicConfig(filename=run.with_name("log"))
    before, short = process_state(), {"train.steps": 2, "data.workers": 1}
    with pytest.raises(KeyboardInterrupt):
        train(world, run, at_step(1, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]), short)
    assert_unchanged(before)

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(UserError, match="its own process group"):
        train(world, run, more=short)
    dist.destroy_process_group()

    before = process_state()  # That group has left its exception hook.
    impatient_in_step_2()
    with pytest.raises(RuntimeError, match="hung in step 2"):
        train(world, run, at_step(2, hang), short)
    with ThreadPoolExecutor(1) as other:
        assert len(other.submit(train, world, run, more={"train.steps": 3}).result().metrics) == 3
    assert_unchanged(before)
    assert "finished: " in run.with_name("log").read_text()
    gc.collect()
    assert not any(type(each) is DeepSpeedEngine for each in gc.get_objects())


def test_one_process_gets_its_state_back_however_a_call_ends(world, tmp_path):
    run_ranks(1, survive_faults_alone, world, tmp_path / "run")
