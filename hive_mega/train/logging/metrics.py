"""What is measured of a step."""

import resource
import time
from typing import Any

import torch

from hive_mega.parallel.stopwatch import Stopwatch
from hive_mega.planning.plan import Planner, StepPlan


def speed_metrics(plan: StepPlan, start: float, stopwatch: Stopwatch) -> dict[str, Any]:
    """`start` is the step's, by time.perf_counter."""
    topology, phases = stopwatch.topology, stopwatch.take()
    seconds = time.perf_counter() - start
    return {
        "tokens_per_s": plan.tokens / seconds,
        "tflops_per_rank": plan.costs.sum().item() / 1e12 / seconds / topology.launch.ranks,
        "memory_gib": peak_memory_gib(topology.device),
        "step_seconds": seconds,
        "seconds": phases,
    }


def plan_metrics(plan: StepPlan, planner: Planner) -> dict[str, Any]:
    return {
        "tokens": plan.tokens,
        "supervised_tokens": plan.supervised,
        "mean_depth": sum(member.depth for member in plan.members) / len(plan.members),
        "balance": plan.balance,
        "merger_samples": dict(enumerate(planner.merger_samples(plan), 1)),
    }


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
