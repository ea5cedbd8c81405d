"""One contender's turn in a round of the training benchmark. Its ranks keep it ready for the next."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.baseline import Baseline, BaselineTrainer, Group, group_by_length
from benchmarks.parent_baseline import TransformersTrainer
from benchmarks.timing import compiled_graphs, synchronized_clock, time_steps, warmed_up
from benchmarks.workload import Workload
from hive_mega.cluster.launcher import Launch
from hive_mega.job.planner import planner_for
from hive_mega.job.preparation import Job, prepare_job
from hive_mega.kernels.attention import packed_attention
from hive_mega.kernels.fp8 import FP8
from hive_mega.kernels.linear import PackedProducts
from hive_mega.kernels.matrix_rate import matrix_flop_per_s
from hive_mega.kernels.resident import storage_dtype
from hive_mega.model.contexts import DenseContext
from hive_mega.parallel.topology import Topology, connect
from hive_mega.planning.hardware import CPU_CORE
from hive_mega.train.logging.metrics import peak_memory_gib

CEILING_SECONDS = 1.5
BLOCK_BYTES = 2**18
MOST_BYTES_LEFT = 2**28  # On a GPU between two turns: the libraries' workspaces.

_released: list[int] = []  # Bytes that each turn gave back.
_for_good = ExitStack()  # These processes are killed when they are no longer needed.
_on_device = ExitStack()


def level_cpu_kernels() -> None:
    """Takes our prepacked weights away, and gives the baseline our attention. Only CPUs have either."""

    def attend(_context: DenseContext, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows, length = q.shape[:2]
        bounds = torch.arange(rows + 1, dtype=torch.int32) * length
        return packed_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), bounds, length).view_as(q)

    _for_good.enter_context(mock.patch.object(DenseContext, "attend", attend))
    _for_good.enter_context(mock.patch.object(PackedProducts, "suit", lambda device, dtype: False))


def our_turn(workload: Workload, steps: range) -> dict[str, Any]:
    """The ceiling is measured before and after, on all ranks at once as in training."""
    training, first_step_seconds = _our_training(workload)
    config, device = training.config, training.topology.device
    dtype = FP8 if config.uses_fp8 and device.type == "cuda" else storage_dtype(config.precision)
    with _host_memory_taken(training.job, device):
        before = matrix_flop_per_s(device, dtype, CEILING_SECONDS)
        figures = time_steps(training, steps)
        ceiling = max(before, matrix_flop_per_s(device, dtype, CEILING_SECONDS))
    return figures | {"first_step_seconds": first_step_seconds, "matrix_tflops": ceiling / 1e12}


def baseline_turn(
    workload: Workload, baseline: Baseline, rows: int, round: int, rounds: int
) -> dict[str, Any] | None:
    """It takes every `rounds`-th micro-batch of the whole run. None if it does not fit in memory."""
    try:
        trainer = _baseline_trainer(workload, baseline)
        job = trainer.job
        groups = group_by_length(job, range(2, workload.steps + 2), rows * trainer.topology.launch.ranks)
        own = groups[round::rounds]
        trainer.use_rows(rows)
        with _host_memory_taken(job, trainer.topology.device):
            trainer.warm_up([trainer.pad([job.corpus[i] for i in ids]) for ids in _own_ids(trainer, own)])
            graphs = compiled_graphs()
            seconds = _time_groups(trainer, own)
    except torch.OutOfMemoryError:
        return None
    cost = planner_for(job.config, job.layout, CPU_CORE).cost
    lengths = [job.corpus.lengths(group.ids) for group in own]
    flop = sum(
        cost.training(each, np.full(len(group.ids), group.depth)).sum()
        for each, group in zip(lengths, own, strict=True)
    )
    tokens = np.concatenate([each.tokens for each in lengths]).reshape(-1, rows)
    return {
        "tflops_per_rank": float(flop) / 1e12 / seconds / trainer.topology.launch.ranks,
        "rows": rows,
        "recompute": baseline.recompute,
        "padding_share": float(1 - tokens.mean() / tokens.max(axis=1).mean()),
        "memory_gib": peak_memory_gib(trainer.topology.device),
        "recompilations": compiled_graphs() - graphs,
    }


def vacate_gpu() -> bool:
    """Drops the model but keeps its graphs, which take longer to make. False if memory stays taken."""
    _on_device.close()
    _our_training.cache_clear()
    _baseline_trainer.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved() <= MOST_BYTES_LEFT


@contextmanager
def _host_memory_taken(job: Job, device: torch.device) -> Iterator[None]:
    """The others need it between two turns. It is touched first, so that no page fault is timed."""
    if device.type == "cpu":  # Small blocks fill the heap's holes.
        kept = planner_for(job.config, job.layout, CPU_CORE).budget.kept_bytes
        needed = max(_released, default=min(int(kept), psutil.virtual_memory().available) // 2)
        blocks = [torch.ones(BLOCK_BYTES, dtype=torch.uint8) for _ in range(needed // BLOCK_BYTES)]
        del blocks
    yield
    process = psutil.Process()
    held = process.memory_info().rss
    ctypes.CDLL(None).malloc_trim(0)
    _released.append(held - process.memory_info().rss)


@cache
def _connected(workload: Workload) -> tuple[Job, Topology]:
    launch = Launch.from_environment()
    job = prepare_job(workload.request, launch.ranks)
    return job, _for_good.enter_context(connect(launch, job.layout))


@cache
def _our_training(workload: Workload) -> Any:
    training, seconds = warmed_up(*_connected(workload))
    _on_device.callback(training.prefetcher.close)
    return training, seconds


@cache
def _baseline_trainer(workload: Workload, baseline: Baseline) -> BaselineTrainer:
    job, topology = _connected(workload.changed("parallel.tensor=1", "parallel.pipeline=1"))
    if baseline.transformers:
        return TransformersTrainer(job, topology)
    trainer = BaselineTrainer(job, baseline, topology)
    _on_device.callback(trainer.engine.destroy)
    return trainer


def _own_ids(trainer: BaselineTrainer, groups: list[Group]) -> list[list[int]]:
    launch = trainer.topology.launch
    return [group.ids.reshape(launch.ranks, -1)[launch.rank].tolist() for group in groups]


def _time_groups(trainer: BaselineTrainer, groups: list[Group]) -> float:
    topology, workers, own = trainer.topology, trainer.job.config.data.workers, _own_ids(trainer, groups)
    loader: DataLoader = DataLoader(
        trainer.job.corpus,  # type: ignore[arg-type]
        batch_sampler=[own[0], *own],
        collate_fn=trainer.pad,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
        pin_memory=topology.device.type == "cuda",
    )
    batches = iter(loader)
    next(batches)  # The workers have started.
    start = synchronized_clock(topology)
    for batch, group in zip(batches, groups, strict=True):
        trainer.micro_step(batch, group.depth)
    return synchronized_clock(topology) - start
