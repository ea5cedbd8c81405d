"""The real launchers, each with the trap that it sets."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from hive_mega.cluster.launcher import Launch
from tests.support.jobs import SETTINGS, assert_equals_unbroken, column, saved_steps
from tests.support.ranks import free_port

PROGRAM = Path(__file__).parents[2] / "pretrain" / "run_stage3.py"


def launcher_command(name, world, run, settings=None):
    port = free_port()
    options = {
        "deepspeed": ["--num_accelerators", "2", f"--master_port={port}"],
        "torchrun": ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"],
    }
    overrides = [*world.overrides(SETTINGS | (settings or {})), f"run.dir={run}"]
    return [Path(sys.executable).with_name(name), *options[name], PROGRAM, "--recipe", "tiny", *overrides]


def test_sigterm_to_all_that_deepspeed_started_saves_the_step(world, interrupted):
    command = launcher_command("deepspeed", world, interrupted, {"train.steps": 10**6, "data.workers": 1})
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as launcher:
        output = ""
        for line in launcher.stdout:
            output += line
            if line.startswith("step 10/"):
                os.killpg(launcher.pid, signal.SIGTERM)
    last = column(interrupted, "step")[-1]
    assert f"stopped after step {last}" in output and "Traceback" not in output, output
    assert saved_steps(interrupted)[-1] == last >= 10


def test_torchrun_on_a_terminal_shows_a_bar(world, unbroken, interrupted):
    screen, terminal = pty.openpty()
    command = launcher_command("torchrun", world, interrupted)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "COLUMNS": "80"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as launcher:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # How a terminal ends.
            while part := os.read(screen, 4096):
                shown += part
    os.close(screen)
    assert launcher.returncode == 0, shown
    assert re.search(
        r"\r12/12 \S+ loss [\d.]+, [\d,]+ tokens/s, \S+ TFLOP/s, [\d.]+ GiB, ETA 00:00", shown.decode()
    )
    assert b"step 12/12" not in shown and b"Warning" not in shown
    assert_equals_unbroken(world, interrupted, unbroken)


@pytest.mark.parametrize(
    ("environment", "launch"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, Launch()),
        (
            {
                "SLURM_STEP_NUM_TASKS": "4",
                "SLURM_STEP_NUM_NODES": "2",
                "SLURM_PROCID": "3",
                "SLURM_LOCALID": "1",
            },
            Launch(3, 4, 1, 2),
        ),
        (
            {
                "SLURM_STEP_NUM_TASKS": "2",
                "RANK": "5",
                "WORLD_SIZE": "8",
                "LOCAL_RANK": "1",
                "LOCAL_SIZE": "4",
            },
            Launch(5, 8, 1, 4),
        ),
    ],
    ids=["a batch script", "srun", "a launcher under srun"],
)
def test_ranks_are_read_from_the_environment(monkeypatch, environment, launch):
    monkeypatch.setattr(os, "environ", environment)
    assert Launch.from_environment() == launch
