"""Runs `hive-mega` on real ranks, with faults planted in them, and keeps what each rank prints."""

import ctypes
import os
import resource
import signal
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from hive_mega import cli
from hive_mega.checkpoint.format import list_checkpoints, step_of
from hive_mega.train.loop import Training
from tests.support.ranks import join_ranks, start_ranks
from tests.support.world import read_arrays, read_metrics

CAPABILITY_VERSION = 0x20080522  # From linux/capability.h.
# One epoch of the world's 24 samples.
SETTINGS = {"train.steps": 12, "train.global_batch": 2, "checkpoint.every": 100, "data.valid": "null"}


@dataclass(frozen=True)
class Outcome:
    codes: list[int]
    outputs: list[str]

    @property
    def text(self):
        return "".join(self.outputs)

    @property
    def errors(self):
        return [line for line in self.text.splitlines() if line.startswith("error: ")]

    def succeeded(self):
        assert not any(self.codes), self.text
        return self

    def refusal(self):
        """The one error line of a job in which every rank failed, with no traceback."""
        assert self.codes == [1] * len(self.codes) and "Traceback" not in self.text, self.text
        assert len(self.errors) == 1, self.text
        return self.errors[0]


def run_job(command, ranks=1, plants=(), frozen=None):
    """Each plant is called in every rank at its start. A `frozen` rank is killed after the others left."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(rank)) for rank in range(ranks)]
        processes = start_ranks(ranks, _run_rank, command, plants, logs)
        if frozen is not None:
            try:
                join_ranks(processes[:frozen] + processes[frozen + 1 :])
            finally:
                processes[frozen].kill()
        return Outcome(join_ranks(processes), [log.read_text() for log in logs])


def train(world, run, ranks=1, settings=None, plants=(), frozen=None):
    return run_job(world.command(run, 3, SETTINGS | (settings or {})), ranks, plants, frozen)


def _run_rank(command, plants, logs):
    with logs[own_rank()].open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    for plant in plants:
        plant()
    cli.main(command)


def own_rank():
    return int(os.environ["RANK"])


@dataclass(frozen=True)
class AtStep:
    """A plant that calls `action` as a step begins, on one rank or all."""

    step: int
    action: object
    rank: int | None = None
    between_saves: bool = False

    def __call__(self):
        take_step, taken = Training.step, []

        def step(training, works):
            taken.append(training.done + len(taken) + 1)
            if taken[-1] == self.step and self.rank in (None, own_rank()):
                if self.between_saves:
                    training.checkpointer.wait()
                self.action()
            return take_step(training, works)

        Training.step = step


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    threading.Event().wait()


def limit_file_size(size):
    """Writes past it fail as on a full disk, and it needs no privileges."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def obey_permissions():
    """Root reads and writes anything until it gives up its capabilities."""
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0)
    assert ctypes.CDLL(None).capset(header, (ctypes.c_uint32 * 6)()) == 0


def lose_reader():
    """As when Ctrl-C ends the `tee` that the job writes to."""
    reader, writer = os.pipe()
    os.close(reader)
    for descriptor in (1, 2):
        os.dup2(writer, descriptor)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_steps(run):
    return [step_of(folder) for folder in list_checkpoints(run)]


def flip_bit(file, position):
    content = bytearray(file.read_bytes())
    content[position] ^= 1
    file.write_bytes(content)


def column(run, key):
    return [line[key] for line in read_metrics(run)]


def assert_equals_unbroken(world, run, unbroken):
    """To the rounding by which layouts differ."""
    for key in ("step", "tokens", "lr"):
        assert column(run, key) == column(unbroken, key)
    assert column(run, "loss") == pytest.approx(column(unbroken, "loss"), rel=1e-4)
    start, actual = read_arrays(world.init), read_arrays(run)
    for name, weight in read_arrays(unbroken).items():
        # Adam turns noise into steps where the gradient is zero in theory, as for the ViT's key bias.
        if not name.endswith("qkv.bias"):
            assert (actual[name] - weight).norm() <= 2e-3 * (weight - start[name]).norm() + 1e-7, name
