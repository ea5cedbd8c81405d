"""One rank's fault ends all ranks, with no launcher to help, and is put down to that rank."""

import os
import signal
from functools import partial

import pytest
import torch.distributed as dist

from hive_mega.cluster.diagnosis import Status, laggards
from hive_mega.cluster.watchdog import Watchdog
from hive_mega.errors import UserError
from tests.support.jobs import AtStep, die, hang, train


def throw(error):
    raise error


def impatient_in_step_2():
    """Only then, so that a slow machine does not trip the limit at start-up."""
    begin = Watchdog.begin

    def begin_impatiently(watchdog, activity, limit=None):
        begin(watchdog, activity, 2 if activity == "step 2" else limit)

    Watchdog.begin = begin_impatiently


def use_port(port):
    os.environ["MASTER_PORT"] = str(port)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def test_a_crash_reaches_every_rank_with_one_traceback(world, tmp_path):
    plant = AtStep(2, partial(throw, ValueError("cosmic ray")), rank=1)
    job = train(world, tmp_path, 3, {"parallel.pipeline": 3}, [plant])
    assert job.codes == [1, 1, 1]
    for output in job.outputs:
        assert "rank 1 on " in output and "failed in step 2: ValueError: cosmic ray" in output
    assert job.text.count("Traceback") == 1 and "in throw" in job.outputs[1]


def test_one_ranks_user_error_is_one_line(world, tmp_path):
    job = train(world, tmp_path, 2, plants=[AtStep(1, partial(throw, UserError("a shard is gone")), rank=1)])
    assert job.refusal() == "error: a shard is gone"


def test_a_hung_rank_is_named_with_its_stack(world, tmp_path):
    job = train(world, tmp_path, 2, {"parallel.tensor": 2}, [impatient_in_step_2, AtStep(2, hang, rank=1)])
    assert job.codes == [1, 1]
    assert all(
        "rank 1 on" in line and "rank 0 on" not in line and "hung in step 2" in line for line in job.errors
    )
    assert len(job.errors) == 2 and "in hang\n" in job.text.partition("last stack of rank 1")[2]


@pytest.mark.parametrize(("fault", "victim"), [(die, 1), (freeze, 0)])
def test_a_dead_or_frozen_rank_is_named(world, tmp_path, fault, victim):
    job = train(world, tmp_path, 2, plants=[impatient_in_step_2, AtStep(2, fault, victim)], frozen=victim)
    assert job.codes[victim] == -signal.SIGKILL and job.codes[1 - victim] == 1
    [line] = job.errors
    assert f"rank {victim} " in line.rpartition("because")[2] and "died or froze" in line
    assert "last stack of rank 1" in job.text


def test_a_job_on_another_jobs_port_says_so_and_leaves_that_job_alone(world, tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for key, value in {"ranks": "2", "joined/0": "1", "joined/1": "1"}.items():
        store.set(f"watchdog/0/0/{key}", value)
    job = train(world, tmp_path, 2, plants=[partial(use_port, store.port)])
    assert "port free" in job.refusal() and not store.check(["watchdog/0/0/verdict"])


def test_if_all_ranks_wait_the_one_furthest_behind_is_blamed():
    statuses = {rank: Status(0, progress, "", "node", True, "") for rank, progress in enumerate([8, 7, 8])}
    assert laggards(statuses) == [1]
