"""Seeded rounds of the machine's faults and the user's slips. Each must end where an unbroken run does.

tools/fault_campaign.sh runs more rounds, and on a small disk that they really fill.
"""

import itertools
import json
import os
import random
import shutil
import signal
import tempfile
import threading
from functools import partial
from pathlib import Path

import pytest

from hive_mega.checkpoint import saver
from hive_mega.checkpoint.format import list_checkpoints
from hive_mega.train.step import Trainer
from tests.support.jobs import (
    SETTINGS,
    AtStep,
    assert_equals_unbroken,
    die,
    flip_bit,
    limit_file_size,
    lose_reader,
    own_rank,
    run_job,
    saved_steps,
)
from tests.support.slips import SLIPS
from tests.support.world import as_overrides

ROUNDS = int(os.environ.get("HIVE_FAULT_ROUNDS", 1))
SMALL_DISK = os.environ.get("HIVE_SMALL_DISK")
LAYOUTS = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (3, 1, 1), (1, 1, 3), (2, 1, 2), (1, 2, 2)]
WEIGHTS = [4, 4, 4, 4, 1, 1, 0.5, 0.5]  # Few ranks start faster.


def die_soon(seconds):
    timer = threading.Timer(seconds, die)
    timer.daemon = True
    timer.start()


def die_after_call(name, count):
    """Of a function that a save goes through."""
    function, calls = getattr(saver, name), itertools.count(1)

    def fatal(*arguments):
        function(*arguments)
        if next(calls) == count:
            die()

    setattr(saver, name, fatal)


def interrupt_behind_tee():
    lose_reader()
    signal.raise_signal(signal.SIGINT)


def fill_disk(spare):
    with Path(SMALL_DISK, "ballast").open("wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(SMALL_DISK).free - spare)


def choose_fault(chance, ranks):
    """Its name, its action, the rank that it strikes and what the job must then say."""
    rank = chance.randrange(ranks)
    full = partial(fill_disk, chance.randrange(2**22)) if SMALL_DISK else partial(limit_file_size, 30_000)
    return chance.choice(
        [
            ("kill", partial(die_soon, chance.uniform(0, 0.1)), chance.choice([rank, None]), ""),
            ("kill while writing", partial(die_after_call, "write_array", chance.randint(1, 20)), rank, ""),
            (
                "kill while committing",
                partial(die_after_call, chance.choice(["write_index", "sync"]), 1),
                0,
                "",
            ),
            ("Ctrl-C with a lost reader", interrupt_behind_tee, None, ""),
            ("full disk", full, rank, "earlier checkpoints are intact"),
        ]
    )


def damage_newest(chance, run):
    folder = list_checkpoints(run)[-1]
    file = chance.choice(sorted(folder.glob("*/*/c.*")))
    position, kind = chance.randrange(file.stat().st_size), chance.choice(["truncation", "bit flip"])
    if kind == "truncation":
        os.truncate(file, position)
    else:
        flip_bit(file, position)
    return kind, f"{folder.name} is damaged"


def note_samples(journal, attempt):
    take_step = Trainer.step

    def step(trainer, work, lr):
        place = trainer.topology.place
        if place.stage == place.tensor_rank == 0:
            ids = [member.sample_id for batch in work.own.micro_batches for member in batch.members]
            with (journal / str(own_rank())).open("a") as file:
                file.write(json.dumps([attempt, work.step, ids]) + "\n")
        return take_step(trainer, work, lr)

    Trainer.step = step


def samples_that_count(journal):
    """Of each step, those of the last attempt that took it."""
    notes = [json.loads(line) for file in journal.iterdir() for line in file.read_text().splitlines()]
    last = {step: attempt for attempt, step, _ in sorted(notes)}
    return sorted(sample for attempt, step, ids in notes if last[step] == attempt for sample in ids)


@pytest.fixture
def run():
    with tempfile.TemporaryDirectory(dir=SMALL_DISK) as folder:
        yield Path(folder)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_run_survives(world, unbroken, run, tmp_path, seed):
    chance, layout = random.Random(seed), None
    for attempt in range(3):
        others = [weight * (each != layout) for each, weight in zip(LAYOUTS, WEIGHTS, strict=True)]
        [layout] = chance.choices(LAYOUTS, others)
        replicas, tensor, stages = layout
        ranks, plants = replicas * tensor * stages, [partial(note_samples, tmp_path, attempt)]
        layout_settings = {"parallel.tensor": tensor, "parallel.pipeline": stages}
        command = world.command(run, 3, SETTINGS | layout_settings | {"checkpoint.every": 2})

        slip = "no slip"
        if saved_steps(run):
            (slip := chance.choice(SLIPS)).assert_refused(world, run, ranks)
            if chance.random() < 0.5:  # All else is left out, and must stand.
                command = [*command[:5], f"run.dir={run}", *as_overrides(layout_settings)]
        damage, report = "no damage", ""
        if len(saved_steps(run)) > 1:
            damage, report = damage_newest(chance, run)
        fault, message = "no fault", "finished: "
        if attempt < 2:
            fault, action, rank, message = choose_fault(chance, ranks)
            resumed = [0, *saved_steps(run)][-2 if report else -1]
            # A save in progress would remove an old checkpoint, and the disk would not be full.
            plants.append(
                AtStep(
                    max(min(resumed + chance.randint(1, 7), 9), resumed + 1),
                    action,
                    rank,
                    fault == "full disk",
                )
            )
        print(f"campaign: seed {seed} | layout {layout} | {slip} | {damage} | {fault}")

        job = run_job(command, ranks, plants)
        assert report in job.text and message in job.text, job.text
        if fault.startswith("Ctrl-C"):
            assert not any(job.codes) and saved_steps(run)[-1] == plants[-1].step, job.text
        else:
            assert any(job.codes) == (attempt < 2), job.text
        if SMALL_DISK:
            Path(SMALL_DISK, "ballast").unlink(missing_ok=True)
    assert_equals_unbroken(world, run, unbroken)
    assert samples_that_count(tmp_path) == list(range(len(world.corpus)))
    assert not list(run.glob("checkpoints/*.partial"))
