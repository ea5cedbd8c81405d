"""What is measured of a step."""

import resource
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.profiler import record_function

from hive_mega.parallel.topology import Topology
from hive_mega.schedule.plan import Planner, StepPlan


class Stopwatch:
    """Splits a step's time into named phases, which a profiler trace shows too."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with record_function(name):
            yield
            self.topology.synchronize()
        self.seconds[name] += time.perf_counter() - start

    def take(self) -> dict[str, float]:
        seconds, self.seconds = self.seconds, defaultdict(float)
        return dict(seconds)


def speed_metrics(plan: StepPlan, seconds: float, stopwatch: Stopwatch) -> dict[str, Any]:
    topology = stopwatch.topology
    return {
        "tokens_per_s": plan.tokens / seconds,
        "tflops_per_rank": plan.costs.sum().item() / 1e12 / seconds / topology.launch.ranks,
        "memory_gib": _peak_memory_gib(topology.device),
        "step_seconds": seconds,
        "seconds": stopwatch.take(),
    }


def plan_metrics(plan: StepPlan, planner: Planner) -> dict[str, Any]:
    return {
        "tokens": plan.tokens,
        "supervised_tokens": plan.supervised,
        "mean_depth": sum(member.depth for member in plan.members) / len(plan.members),
        "balance": plan.balance,
        "merger_samples": dict(enumerate(planner.merger_samples(plan), 1)),
    }


def _peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
