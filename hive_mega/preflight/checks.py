"""A short rehearsal of a job, in a scratch folder of its run, to find faults before they cost a day."""

import logging
import math
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from more_itertools import map_reduce

from hive_mega.checkpoint.format import checkpoint_folder
from hive_mega.checkpoint.pretrained import open_pretrained
from hive_mega.cluster.watchdog import Watchdog
from hive_mega.config import Request, config_from, settings_of
from hive_mega.errors import UserError
from hive_mega.job.preparation import Job, prepare_job
from hive_mega.job.run_folder import RunFolder
from hive_mega.kernels.resident import storage_dtype
from hive_mega.model.hive import HiveModel
from hive_mega.parallel.topology import Topology
from hive_mega.planning.plan import StepPlan
from hive_mega.preflight.probes import probe_collectives, probe_device
from hive_mega.seeds import Stream, derive_seed
from hive_mega.train.feed import Work
from hive_mega.train.logging.metrics import peak_memory_gib
from hive_mega.train.loop import Training
from hive_mega.train.packing import pack_samples
from hive_mega.train.rehearsal import fullest_work
from hive_mega.train.start import started

log = logging.getLogger(__name__)

SCRATCH = ".preflight"
DEPTH = 4  # The least at which every cue is used.
SLOW_SHARE = 0.7  # Of the median GPU's rate. A job runs at the pace of its slowest rank.
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 0.02, "fp8": 0.05, "fp8_te": 0.05}
ENGLISH = (
    "The village stands at the foot of a hill, on the north bank of the river. Most of the people who live "
    "there work on the farms nearby, and their children go to school in the next town. In the summer the "
    "days are long and warm, but in the winter it is often so cold that the river freezes. There is a small "
    "church in the middle of the village, which was built more than three hundred years ago."
)


def preflight(request: Request, watchdog: Watchdog) -> None:
    job = _in_scratch(prepare_job(request, watchdog.launch.ranks))
    with started(job, watchdog) as topology:
        # In a folder of its own, so that what a killed preflight left is never taken for a run.
        job = replace(job, run=RunFolder(job.run.path / "trial"))
        _clear_trial(job, topology)
        faults = [*_check_devices(job, topology)]
        if topology.launch.ranks > 1:
            rates = (f"{name} {rate:.3g} GB/s" for name, rate in probe_collectives(topology).items())
            log.info("collectives | %s", " | ".join(rates))

        watchdog.begin("loading and compiling")
        training = Training(job, topology)
        watchdog.begin("the trial of the fullest micro-batches")
        _try_fullest(training)

        watchdog.begin("the trial step")
        work = _shortened_step(training)
        metrics = training.step(iter([work]))
        if not math.isfinite(metrics["grad_norm"]):
            faults.append("the first step's gradient is not finite")

        watchdog.begin("the trial save")
        try:
            faults += _check_storage(training)
        finally:
            _clear_trial(job, topology)

        watchdog.begin("the check on one rank")
        with topology.together():
            if topology.is_main:
                faults += _check_alone(training, work.plan, metrics["loss"])
                if faults:
                    raise UserError(f"preflight failed: {'; '.join(faults)}")
    log.info("preflight passed")


def _in_scratch(job: Job) -> Job:
    """A new run, from the weights that the real one would load."""
    init = open_pretrained(saved[-1]) if (saved := job.checkpoints()) else job.init
    config = config_from(settings_of(job.config) | {"run.branch_from": None})
    return replace(job, config=config, init=init, run=RunFolder(job.run.path / SCRATCH), past=None)


def _try_fullest(training: Training) -> None:
    """If it does not fit, the error is the one that the run would have met some day."""
    work, topology = fullest_work(training.feed), training.topology
    training.trainer.rehearse(work)
    largest = max(batch.tokens for batch in work.own.micro_batches)
    peak = max(topology.collect(peak_memory_gib(topology.device)))
    log.info("memory | %.1f GiB at most, with micro-batches of %d tokens", peak, largest)


def _shortened_step(training: Training) -> Work:
    """Few and shallow samples, so that one rank can repeat them all."""
    ids = training.feed.order.ids(0, max(training.job.layout.replicas, 4))
    return training.feed.work(1, ids, np.full(len(ids), DEPTH), training=True)


def _clear_trial(job: Job, topology: Topology) -> None:
    if topology.is_main:
        shutil.rmtree(job.run.path, ignore_errors=True)


def _check_devices(job: Job, topology: Topology) -> Iterator[str]:
    reports = topology.collect(probe_device(topology, storage_dtype(job.config.precision)))
    for (host, name), devices in map_reduce(reports, lambda each: (each.host, each.name)).items():
        rates = " ".join(f"{device.tflops:.3g}" for device in devices)
        free = min(device.free_gib for device in devices)
        node = f"node {host} | {len(devices)} x {name}"
        log.info("%s | %.0f GiB free | matrix rate %s TFLOP/s", node, free, rates)
    typical = median(report.tflops for report in reports)
    for rank, report in enumerate(reports):
        if topology.device.type == "cuda" and report.tflops < SLOW_SHARE * typical:
            yield f"rank {rank} on {report.host} has {report.tflops:.0f} TFLOP/s, others {typical:.0f}"


def _check_storage(training: Training) -> Iterator[str]:
    checkpointer, sharded, run = training.checkpointer, training.trainer.sharded, training.job.run.path

    def pieces() -> list[torch.Tensor]:
        return [sharded.piece(name, kind) for name in sharded.shards for kind in sharded.kinds(name)]

    def sums() -> list[int]:
        return [int(piece.view(torch.int32).sum()) for piece in pieces()]

    saved, start = sums(), time.perf_counter()
    checkpointer.save(1, background=False)
    save_seconds = time.perf_counter() - start
    for piece in pieces():
        piece.zero_()
    start = time.perf_counter()
    checkpointer.resume([checkpoint_folder(run, 1)])
    load_seconds = time.perf_counter() - start
    size = sum(file.stat().st_size for file in checkpoint_folder(run, 1).rglob("*")) / 2**30
    log.info("checkpoint | %.3g GiB | saved in %.1f s | loaded in %.1f s", size, save_seconds, load_seconds)
    if any(training.topology.any(sums() != saved)):
        yield f"a checkpoint in {run} came back changed"
    # The trial's own is still there, with the frozen weights, and stands for the one that is written
    # before the oldest goes.
    frozen = sum(
        4 * math.prod(shape) for name, shape in sharded.shapes.items() if name not in sharded.trained
    )
    needed, free = (
        (size - frozen / 2**30) * training.config.checkpoint.keep,
        shutil.disk_usage(run).free / 2**30,
    )
    if free < needed:
        yield f"the checkpoints need {needed + size:.0f} GiB, and the disk has {free + size:.0f}"


@torch.no_grad()
def _check_alone(training: Training, plan: StepPlan, loss_of_all: float) -> Iterator[str]:
    """With the plain model, loaded anew from the weights that the job starts from."""
    job, device, precision = training.job, training.topology.device, training.config.precision
    model = HiveModel.from_weights(job.model, job.initial_weights(device), storage_dtype(precision), device)
    alone = _first_step_loss(model, training, plan)
    log.info("loss | %.4f on one rank | %.4f on %s", alone, loss_of_all, job.layout)
    if not math.isclose(alone, loss_of_all, rel_tol=LOSS_TOLERANCE[precision]):
        yield f"all ranks together compute a loss of {loss_of_all:.4f}, and one alone {alone:.4f}"

    tokenizer = job.corpus.tokenizer
    ids = torch.tensor([tokenizer.special.begin_text, *tokenizer.encode(ENGLISH)], device=device)
    depth = job.init.config.depth if job.init else None
    english = F.cross_entropy(model(ids[None], depth).logits[0, :-1], ids[1:]).item()
    guessing = math.log(tokenizer.vocab_size)
    log.info("English | loss %.2f | guessing gives %.2f", english, guessing)
    starts_from_huginn = job.init is not None and job.init.config.vision is None
    if starts_from_huginn and not english < guessing / 2:
        yield f"{job.config.model.init} does not know English (loss {english:.2f}); are its weights right?"


def _first_step_loss(model: HiveModel, training: Training, plan: StepPlan) -> float:
    config, device, total = training.config, training.topology.device, 0.0
    for member in plan.members:
        sample = training.job.corpus[member.sample_id]
        tensors = pack_samples([sample], model.config.image_token).to(device)
        seed = derive_seed(config.run.seed, Stream.STATES, 1, member.slot)
        state = model.draw_state((1, member.tokens), torch.Generator(device).manual_seed(seed))
        rows = {"image_rows": tensors.image_rows, "scored_rows": tensors.scored_rows}
        logits = model(tensors.input_ids[None], member.depth, state, tensors.tiles, **rows).logits
        total += F.cross_entropy(logits, tensors.targets, reduction="sum").item()
    return total / plan.supervised
