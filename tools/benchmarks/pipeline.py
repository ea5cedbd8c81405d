"""The ring on two ranks against one rank and against its prediction; and the paper's size, simulated."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.ranks import run_on_ranks
from benchmarks.timing import time_training
from benchmarks.workload import Workload, add_workload_arguments, create_workload, draw_lengths
from hive_mega.config import load_config
from hive_mega.job.planner import planner_for
from hive_mega.job.preparation import prepare_job
from hive_mega.planning.depths import draw_depths
from hive_mega.planning.hardware import H100, typical_hardware
from hive_mega.planning.layout import Layout
from hive_mega.planning.order import Lengths
from hive_mega.predict.predictor import Prediction, Predictor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument("--simulated-steps", type=int, default=16)
    parser.add_argument("--simulate-only", action="store_true")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    simulated = {
        precision: _simulate_paper(arguments.simulated_steps, precision) for precision in ("bf16", "fp8")
    }
    figures = {"simulated": simulated, **_time_planning()}
    if arguments.simulate_only:
        return figures
    threads = None if torch.cuda.is_available() else 1
    with tempfile.TemporaryDirectory() as folder:
        workload = create_workload(arguments, Path(folder))
        alone = run_on_ranks(1, time_training, workload, threads=threads)
        ring = run_on_ranks(2, time_training, workload.changed("parallel.pipeline=2"), threads=threads)
        predicted = _predict_ring(workload, alone)
    return {
        "one_rank": alone,
        "ring": ring,
        "speedup": ring["tokens_per_s"] / alone["tokens_per_s"],
        "predicted_tokens_per_s": predicted,
        "prediction_error": predicted / ring["tokens_per_s"] - 1,
    } | figures


def _predict_ring(workload: Workload, alone: dict[str, Any]) -> float:
    """The planner is told what one rank sustained, and nothing about the ring."""
    job = prepare_job(workload.request, 1)
    rate = alone["compute_tflops"] * 1e12
    hardware = typical_hardware("cuda" if torch.cuda.is_available() else "cpu", job.config).sustaining(rate)
    order, batch = job.corpus.order(job.config.run.seed), job.config.train.global_batch
    batches = [job.corpus.lengths(order.batch(step, batch)) for step in range(2, workload.steps + 2)]
    prediction = Predictor(job.config, Layout(stages=2), hardware).predict(batches, first_step=2)
    return prediction.tokens / prediction.seconds


def _time_planning() -> dict[str, float]:
    """What each of 64 ranks spends on planning a step of the paper's recipe."""
    config = load_config("paper", 3)
    batch = config.train.global_batch
    planner, lengths = planner_for(config, Layout(64), H100), draw_lengths(config, batch)
    seconds, balances = [], []
    for step in range(1, 101):
        start = time.perf_counter()
        plan = planner.plan_step(np.arange(batch), lengths, draw_depths(config, step))
        planner.plan_replica(plan, 0)
        seconds.append(time.perf_counter() - start)
        balances.append(plan.balance)
    return {"plan_milliseconds": 1e3 * median(seconds), "worst_plan_balance": min(balances)}


def _simulate_paper(steps: int, precision: str) -> dict[str, Any]:
    """Stage 3 on H100s with 400 Gb/s links."""

    def simulate(gpus: int, batch: int, stages: int, *overrides: str) -> Prediction:
        config = load_config(
            "paper", 3, None, [f"train.global_batch={batch}", f"precision={precision}", *overrides]
        )
        columns = np.array(draw_lengths(config, steps * batch)).reshape(3, steps, batch)
        batches = [Lengths(*columns[:, step]) for step in range(steps)]
        layout = Layout(gpus // stages, 1, stages)
        return Predictor(config, layout, typical_hardware("cuda", config)).predict(batches, replicas=4)

    def best_rate_per_gpu(gpus: int) -> float:
        predictions = [simulate(gpus, 1024, stages) for stages in (1, 2, 4)]
        return max(
            each.tokens / each.seconds / gpus
            for each in predictions
            if each.memory_bytes <= H100.memory_bytes
        )

    layouts = {f"pp{stages}": simulate(64, 256, stages) for stages in (1, 2, 4)}
    layouts["literal"] = simulate(63, 256, 3, "parallel.placement=literal")
    return {
        "busy_share_64_gpus": {name: each.busy_share for name, each in layouts.items()},
        "memory_gb_64_gpus": {name: each.memory_bytes / 1e9 for name, each in layouts.items()},
        "rate_per_gpu_256_over_8": best_rate_per_gpu(256) / best_rate_per_gpu(8),
    }
