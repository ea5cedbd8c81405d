"""Estimates training speed on H100s, beside the baselines, from traces on the null GPU. It needs no GPU."""

import argparse
import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from benchmarks.baseline import (
    BASELINES,
    FP8_BASELINES,
    BaselineTrainer,
    Group,
    check_comparable,
    group_by_length,
    speedups,
)
from benchmarks.workload import Workload, add_workload_arguments, create_workload
from estimator import rule
from estimator.timeline import replay
from estimator.trace import trace
from hive_mega.cluster.launcher import Launch
from hive_mega.errors import UserError
from hive_mega.job.planner import planner_for
from hive_mega.job.preparation import Job, prepare_job
from hive_mega.parallel.topology import connect
from hive_mega.planning.depths import draw_depths
from hive_mega.planning.hardware import H100
from hive_mega.planning.plan import Planner, StepPlan
from hive_mega.predict.predictor import Predictor
from hive_mega.train.loop import Training
from null_gpu.environment import lone_ranks

log = logging.getLogger("hive_mega.benchmark")

SAMPLES = 2048
SURVEYED_STEPS = 200
ROWS = (1, 2, 4, 8, 16)
ALL_BASELINES = BASELINES | FP8_BASELINES


@dataclass
class Total:
    """Of one GPU."""

    flop: float = 0
    seconds: Counter[str] = field(default_factory=Counter)

    def figures(self, steps: int) -> dict[str, Any]:
        return {
            "tflops_per_gpu": self.flop / self.seconds.total() / 1e12,
            "step_seconds": self.seconds.total() / steps,
            "seconds": {kind: seconds / steps for kind, seconds in self.seconds.most_common()},
            "memory_gib": torch.cuda.max_memory_allocated() / 2**30,
            "graph_breaks": len(torch._dynamo.utils.counters["graph_break"]),
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.set_defaults(size="paper", steps=5)
    parser.add_argument("--gpus", type=int, default=64)
    parser.add_argument("--baselines", nargs="*", choices=ALL_BASELINES, default=list(ALL_BASELINES))


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    arguments.overrides = ["precision=fp8", "train.global_batch=256", "data.workers=0", *arguments.overrides]
    with tempfile.TemporaryDirectory() as folder:
        workload = create_workload(arguments, Path(folder), SAMPLES).changed(f"train.steps={SURVEYED_STEPS}")
        config = workload.config()
        check_comparable(config, arguments.baselines)
        _refuse_unpriced(workload, arguments)
        steps = _typical_steps(prepare_job(workload.request, arguments.gpus), arguments.steps)
        log.info("tracing steps %s as one of %d null GPUs", steps, arguments.gpus)
        with lone_ranks(arguments.gpus, at_once=2) as pool:
            price = partial(_price_baseline, workload, steps)
            tracing = pool.submit(_price_ours, workload, steps)
            # The two precisions take turns, so that each one's kernels are compiled only once.
            names = sorted(arguments.baselines, key=lambda name: ALL_BASELINES[name].zero_stage)
            pending = {name: pool.submit(price, name, recompute=False) for name in names}
            ours = tracing.result()
            baselines = {
                name: pending[name].result() or pool.submit(price, name, recompute=True).result()
                for name in names
            }
    ceiling = rule.FP8_FLOP_PER_S if config.uses_fp8 else rule.BF16_FLOP_PER_S
    rates = {name: each["tflops_per_gpu"] for name, each in baselines.items() if each}
    return {
        "source": "an estimate from the null GPU, not a measurement",
        "gpus": arguments.gpus,
        "precision": config.precision,
        "baselines": {name: baselines[name] or "does not fit" for name in arguments.baselines},
        **ours,
        "ceiling_share": ours["tflops_per_gpu"] * 1e12 / ceiling,
        **speedups(ours["tflops_per_gpu"], rates),
    }


def _refuse_unpriced(workload: Workload, arguments: argparse.Namespace) -> None:
    config = workload.config()
    if config.parallel.tensor * config.parallel.pipeline > 1:
        raise UserError("one rank's trace prices replicas only; `hive-mega plan` predicts other layouts")
    if config.precision not in ("bf16", "fp8") or config.train.offload:
        raise UserError("the rule prices precision=bf16 and precision=fp8, without train.offload")
    if arguments.baselines and config.train.global_batch % arguments.gpus:
        raise UserError("the baselines need train.global_batch to be a multiple of --gpus")


def _plan(job: Job, planner: Planner, step: int) -> StepPlan:
    ids = job.corpus.order(job.config.run.seed).batch(step, job.config.train.global_batch)
    return planner.plan_step(
        ids, job.corpus.lengths(ids), draw_depths(job.config, step, (step - 1) / job.steps)
    )


def _typical_steps(job: Job, count: int) -> list[int]:
    """Steps differ much in depth. These stand at even quantiles of a run's first steps, by cost."""
    planner = planner_for(job.config, replace(job.layout, replicas=1), H100)
    by_cost = sorted(range(1, SURVEYED_STEPS + 1), key=lambda step: _plan(job, planner, step).costs.sum())
    return [by_cost[int((index + 0.5) * SURVEYED_STEPS / count)] for index in range(count)]


def _price(work: Callable[[], object]) -> Counter[str]:
    work()  # It compiles, and fills the allocator's cache.
    return Counter(replay(trace(work)))


def _price_ours(workload: Workload, steps: Sequence[int]) -> dict[str, Any]:
    """A step lasts as long as its slowest rank's share, so each rank that may be it is traced."""
    launch, total, tokens = Launch.from_environment(), Total(), 0
    job = prepare_job(workload.request, launch.ranks)
    with connect(launch, job.layout) as topology:
        training = Training(job, topology)

        def price_share(step: int, replica: int) -> Counter[str]:
            training.feed.replica = replica
            work = training.feed.training_work(step)
            return _price(lambda: training.step(iter([work])))

        try:
            for step in steps:
                plan = _plan(job, training.planner, step)
                shares = [price_share(step, replica) for replica in _likely_slowest(training.planner, plan)]
                total.seconds.update(max(shares, key=lambda seconds: sum(seconds.values())))
                total.flop += float(plan.costs.sum()) / launch.ranks
                tokens += plan.tokens
        except torch.OutOfMemoryError:
            raise UserError(f"this job does not fit {launch.ranks} H100s") from None
        return total.figures(len(steps)) | {
            "tokens_per_s": tokens / total.seconds.total(),
            "tokens_per_sample": tokens / len(steps) / job.config.train.global_batch,
            "planned_step_seconds": fmean(_planned_seconds(job, training.planner, step) for step in steps),
        }


def _planned_seconds(job: Job, planner: Planner, step: int) -> float:
    """What `hive-mega plan` makes of the same step."""
    lengths = job.corpus.lengths(np.array([member.sample_id for member in _plan(job, planner, step).members]))
    return Predictor(job.config, job.layout, planner.speeds.hardware).predict([lengths], step).seconds


def _likely_slowest(planner: Planner, plan: StepPlan) -> set[int]:
    """The replicas with the most work, with the most tokens, and that the planner expects last."""
    replicas = range(planner.replicas)
    tokens = [sum(plan.members[slot].tokens for slot in share) for share in plan.shares]
    seconds = [planner.plan_replica(plan, replica).timetable.seconds for replica in replicas]
    return {int(np.argmax(each)) for each in (plan.loads, tokens, seconds)}


def _price_baseline(
    workload: Workload, steps: Sequence[int], name: str, recompute: bool
) -> dict[str, Any] | None:
    """At its best micro-batch size. None if even one sample does not fit."""
    launch, results = Launch.from_environment(), []
    job = prepare_job(workload.request, launch.ranks)
    samples_per_rank = job.config.train.global_batch // launch.ranks
    with connect(launch, job.layout) as topology:
        try:
            trainer = BaselineTrainer(job, replace(ALL_BASELINES[name], recompute=recompute), topology)
            for rows in (rows for rows in ROWS if samples_per_rank % rows == 0):
                total = _price_rows(trainer, group_by_length(job, steps, rows * launch.ranks), rows)
                results.append(total.figures(len(steps)) | {"rows": rows, "recompute": recompute})
                log.info(
                    "%s with %d rows: an estimated %.0f TFLOP/s", name, rows, results[-1]["tflops_per_gpu"]
                )
        except torch.OutOfMemoryError:
            pass
    return max(results, key=lambda result: result["tflops_per_gpu"], default=None)


def _price_rows(trainer: BaselineTrainer, groups: list[Group], rows: int) -> Total:
    """A whole run has enough samples of each length, so this rank takes average rows and waits for none."""
    job, total = trainer.job, Total()
    cost = planner_for(job.config, job.layout, H100).cost
    trainer.use_rows(rows)
    per_step = trainer.engine.gradient_accumulation_steps()

    def step(micro_batches: list[tuple[np.ndarray, int]]) -> Callable[[], object]:
        batches = [(trainer.pad([job.corpus[each] for each in ids]), depth) for ids, depth in micro_batches]
        return partial(_run_all, trainer, batches)

    def average_rows(group: Group) -> np.ndarray:
        tokens = job.corpus.lengths(group.ids).tokens.reshape(-1, rows).sum(axis=1)
        return group.ids.reshape(-1, rows)[np.abs(tokens - tokens.mean()).argmin()]

    step([(groups[0].ids[:rows], groups[0].depth)] * per_step)()  # The longest rows must fit too.
    own = [(average_rows(group), group.depth) for group in groups]
    for first in range(len(own) // per_step):
        total.seconds.update(_price(step(own[first :: len(own) // per_step])))
    total.flop = sum(
        float(cost.training(job.corpus.lengths(ids), np.full(rows, depth)).sum()) for ids, depth in own
    )
    return total


def _run_all(trainer: BaselineTrainer, batches: list[Any]) -> None:
    for batch, depth in batches:
        trainer.micro_step(batch, depth)
