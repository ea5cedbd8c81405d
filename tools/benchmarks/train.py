"""Training speed beside the baselines: at a sixth of the paper's width on a CPU, at its size on a GPU."""

import argparse
import logging
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessException

from benchmarks.baseline import Baseline, time_baseline
from benchmarks.ranks import run_on_ranks
from benchmarks.timing import time_training
from benchmarks.workload import Workload, add_workload_arguments, create_workload
from hive_mega.errors import UserError
from hive_mega.kernels.matrix_rate import matrix_flop_per_s
from hive_mega.parallel.launcher import Launch
from hive_mega.parallel.topology import connect
from hive_mega.schedule.layout import Layout

log = logging.getLogger("hive_mega.benchmark")

# Fewer rows pad less. ZeRO-3 gathers the core in each iteration of each micro-batch, so it wants more.
ROWS = {"zero3": [4], "zero2": [2, 4], "fp8": [2, 4]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    add, gpus = parser.add_argument, torch.cuda.device_count()
    add("--ranks", type=int, default=1 if gpus else 2)
    add("--rows", type=int, nargs="+", help="the baselines' micro-batch sizes; the best counts")
    baselines = ["zero3", "zero2", "fp8"]
    add("--baselines", nargs="*", choices=baselines, default=baselines if gpus else baselines[:2])


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    ranks, on_gpu = arguments.ranks, torch.cuda.is_available()
    if "fp8" in arguments.baselines and not find_spec("torchao"):
        raise UserError("the fp8 baseline needs torchao, which `make install` brings")
    with tempfile.TemporaryDirectory() as folder:
        workload = create_workload(arguments, Path(folder))
        rows = {name: arguments.rows or ROWS[name] for name in arguments.baselines}
        batch = workload.config().train.global_batch
        if any(batch % (ranks * count) for counts in rows.values() for count in counts):
            raise UserError("the baselines need train.global_batch to be a multiple of --ranks times --rows")
        log.info("timing hive-mega")
        ours = run_on_ranks(ranks, time_training, workload)
        matrix_tflops = run_on_ranks(ranks, _matrix_tflops)
        baselines = {name: _best(name, workload, ranks, rows[name]) for name in arguments.baselines}

    figures = {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "ranks": ranks,
        "precision": workload.config().precision,
        "hive_mega": ours,
        **baselines,
        "matrix_tflops_per_rank": matrix_tflops,
        "ceiling_share": ours["tflops_per_rank"] / matrix_tflops,
    }
    speedups = {name: ours["tokens_per_s"] / each["tokens_per_s"] for name, each in baselines.items() if each}
    bf16 = [speedups.get(name) for name in baselines if name != "fp8"]
    if bf16 and all(bf16):
        figures["speedup"] = min(filter(None, bf16))
    keys = {"zero3": "speedup_zero3", "zero2": "speedup_zero2", "fp8": "speedup_fp8_baseline"}
    return figures | {keys[name]: speedup for name, speedup in speedups.items()}


def _best(name: str, workload: Workload, ranks: int, row_counts: list[int]) -> dict[str, Any] | None:
    """Where memory is short, it gets smaller micro-batches first, and recomputation only after that."""
    zero_stage = 3 if name == "zero3" else 2
    results: list[dict[str, Any]] = []
    fallbacks = [(rows, False) for rows in (2, 1) if rows < min(row_counts)] + [(min(row_counts), True)]
    for attempt, (rows, recompute) in enumerate([(rows, False) for rows in row_counts] + fallbacks):
        if results and attempt >= len(row_counts):
            break
        log.info("timing the %s baseline with %d rows%s", name, rows, ", recomputing" * recompute)
        baseline = Baseline(zero_stage, rows, recompute, torchao_fp8=name == "fp8")
        try:
            results += filter(None, [run_on_ranks(ranks, time_baseline, workload, baseline)])
        except ProcessException as error:  # The other figures are still worth having.
            log.error("the %s baseline failed: %s", name, error)
            break
    return max(results, key=lambda result: result["tokens_per_s"], default=None)


def _matrix_tflops() -> float:
    launch = Launch.from_environment()
    with connect(launch, Layout(launch.ranks)) as topology:  # All ranks at once, as in training.
        return matrix_flop_per_s(topology.device, torch.bfloat16, seconds=4) / 1e12
