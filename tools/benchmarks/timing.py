"""Times hive-mega's own training steps, through the trainer that users run."""

import time
from collections import Counter
from itertools import chain, islice, tee
from typing import Any

import psutil
import torch
import torch.distributed as dist

from benchmarks.workload import Workload
from hive_mega.cluster.launcher import Launch
from hive_mega.job.preparation import Job, prepare_job
from hive_mega.parallel.topology import Topology, connect
from hive_mega.planning.memory import OUTSIDE_BYTES
from hive_mega.predict.predictor import Predictor
from hive_mega.train.loop import Training


def time_training(workload: Workload) -> dict[str, Any]:
    launch = Launch.from_environment()
    job = prepare_job(workload.request, launch.ranks)
    with connect(launch, job.layout) as topology:
        return time_steps(warmed_up(job, topology)[0], range(2, workload.steps + 2))


def warmed_up(job: Job, topology: Topology) -> tuple[Training, float]:
    """After its first step, with the seconds from the process's start to there."""
    training = Training(job, topology)
    training.step(training.prefetcher.stream(range(1, 2)))
    return training, time.time() - psutil.Process().create_time()


def time_steps(training: Training, numbers: range) -> dict[str, Any]:
    works = training.prefetcher.stream(numbers)
    if training.config.data.workers:  # In a run they have read ahead during the step before.
        works = chain([next(works)], works)
    works, planned = tee(works)
    graphs, start = compiled_graphs(), synchronized_clock(training.topology)
    steps = [training.step(works) for _ in numbers]
    seconds = synchronized_clock(training.topology) - start
    phases: Counter[str] = Counter()
    for step in steps:
        phases.update(step["seconds"])
    tokens = sum(step["tokens"] for step in steps)
    teraflop = sum(step["tflops_per_rank"] * step["step_seconds"] for step in steps)
    timetables = [work.own.timetable for work in islice(planned, len(steps))]
    predictor = Predictor(training.config, training.job.layout, training.planner.speeds.hardware)
    planned_bytes = max(predictor.memory_bytes(0, each) for each in timetables) - OUTSIDE_BYTES
    return {
        "loss": steps[-1]["loss"],
        "grad_norm": steps[-1]["grad_norm"],
        "tokens_per_s": tokens / seconds,
        "tflops_per_rank": teraflop / seconds,
        "compute_tflops": teraflop / phases["compute"],
        "estimated_compute_tflops": teraflop / sum(each.seconds for each in timetables),
        "tokens_per_sample": tokens / len(steps) / training.config.train.global_batch,
        "seconds": seconds,
        "time_share": {phase: spent / seconds for phase, spent in phases.items()},
        "memory_gib": steps[-1]["memory_gib"],
        "estimated_memory_gib": planned_bytes / 2**30,
        "recompilations": compiled_graphs() - graphs,
    }


def synchronized_clock(topology: Topology) -> float:
    topology.synchronize()
    dist.barrier(topology.host_group)
    return time.perf_counter()


def compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
