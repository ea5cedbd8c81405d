"""Training speed beside the baselines: at a sixth of the paper's width on a CPU, at its size on a GPU."""

import argparse
import logging
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.baseline import BASELINES, FP8_BASELINES, Baseline, check_comparable, speedups
from benchmarks.ranks import Ranks
from benchmarks.turns import baseline_turn, level_cpu_kernels, our_turn, vacate_gpu
from benchmarks.workload import Workload, add_workload_arguments, create_workload
from hive_mega.errors import UserError

log = logging.getLogger("hive_mega.benchmark")

Turn = dict[str, Any]


@dataclass
class Contender:
    ranks: Ranks
    level_kernels: bool = False
    turns: list[Turn] = field(default_factory=list)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.level_kernels:
            self.ranks.call(level_cpu_kernels)
        result = self.ranks.call(function, *arguments)
        if torch.cuda.is_available() and not self.ranks.call(vacate_gpu):  # It holds one contender at a time.
            self.ranks.close()
        return result

    def rate(self, round: int) -> float:
        """0 if it took no turn in that round."""
        return self.turns[round]["tflops_per_rank"] if round < len(self.turns) else 0

    def middle_turn(self) -> Turn:
        return sorted(self.turns, key=lambda turn: turn["tflops_per_rank"])[len(self.turns) // 2]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    add, gpus = parser.add_argument, torch.cuda.device_count()
    parser.set_defaults(steps=3 if gpus else 1)
    add("--ranks", type=int, default=1 if gpus else 2)
    add("--rounds", type=int, default=3, help="in each, every contender takes --steps steps")
    add("--rows", type=int, nargs="+", default=[1, 2, 4] if gpus else [2, 4], help="the baselines' sizes")
    every = [*BASELINES, *FP8_BASELINES]
    add("--baselines", nargs="*", choices=every, default=every if gpus else list(BASELINES))
    add("--bf16-too", action="store_true", help="beside FP8, let our bf16 take turns as well")
    add("--level-kernels", action="store_true", help="on a CPU, give both sides the same kernels")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    rounds, steps = arguments.rounds, arguments.steps
    if min(rounds, arguments.ranks, *arguments.rows) < 1:
        raise UserError("--rounds, --ranks and --rows must be at least 1")
    if FP8_BASELINES.keys() & arguments.baselines and not find_spec("torchao"):
        raise UserError("the FP8 baselines need torchao, which `make install` brings")
    if arguments.level_kernels and torch.cuda.is_available():
        raise UserError("--level-kernels is for a CPU, and this machine would run on its GPU")
    arguments.steps *= rounds
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        workload = create_workload(arguments, Path(folder))
        config = workload.config()
        check_comparable(config, arguments.baselines)
        if arguments.baselines and any(
            config.train.global_batch % (arguments.ranks * rows) for rows in arguments.rows
        ):
            raise UserError("the baselines need train.global_batch to be a multiple of --ranks times --rows")
        if arguments.bf16_too and not config.uses_fp8:
            raise UserError("--bf16-too is for a run in FP8; add precision=fp8")
        ours, in_bf16, *others = (
            Contender(running.enter_context(closing(Ranks(arguments.ranks))), arguments.level_kernels)
            for _ in range(2 + len(arguments.baselines))
        )
        baselines = dict(zip(arguments.baselines, others, strict=True))
        racing = dict(baselines)
        for round in range(rounds):
            log.info("round %d of %d", round + 1, rounds)
            numbers = range(2 + round * steps, 2 + (round + 1) * steps)
            ours.turns.append(ours.call(our_turn, workload, numbers))
            log.info("ours: %.3g TFLOP/s", ours.rate(round))
            if arguments.bf16_too:
                in_bf16.turns.append(in_bf16.call(our_turn, workload.changed("precision=bf16"), numbers))
                log.info("ours in bf16: %.3g TFLOP/s", in_bf16.rate(round))
            for name, contender in list(racing.items()):
                take_baseline_turn(contender, (BASELINES | FP8_BASELINES)[name], workload, round, arguments)
                log.info("%s: %.3g TFLOP/s", name, contender.rate(round))
                if not round:
                    _retire_losers(racing, name)

    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "ranks": arguments.ranks,
        "precision": config.precision,
        **{name: each.middle_turn() if each.turns else "does not fit" for name, each in baselines.items()},
        **_compared(ours, baselines),
        **({"bf16": _compared(in_bf16, baselines)} if in_bf16.turns else {}),
    }


def _compared(ours: Contender, baselines: dict[str, Contender]) -> dict[str, Any]:
    rates = [turn["tflops_per_rank"] for turn in ours.turns]
    by_round = [
        speedups(rate, {name: each.rate(round) for name, each in baselines.items()})
        for round, rate in enumerate(rates)
    ]
    ceiling = max(turn["matrix_tflops"] for turn in ours.turns)
    figures = {
        "hive_mega": ours.middle_turn() | {"first_step_seconds": ours.turns[0]["first_step_seconds"]},
        "matrix_tflops_per_rank": ceiling,
    }
    figures |= with_spread("ceiling_share", [rate / ceiling for rate in rates])
    for key in by_round[0]:
        figures |= with_spread(key, [each[key] for each in by_round if key in each])
    return figures


def _retire_losers(racing: dict[str, Contender], newest: str) -> None:
    """Of each precision's baselines, only the first round's fastest goes on."""
    family = BASELINES if newest in BASELINES else FP8_BASELINES
    tried = [name for name in family if name in racing and racing[name].turns]
    fastest = max(tried, key=lambda name: racing[name].rate(0), default=None)
    for name in {newest, *tried}:
        if name != fastest:
            racing.pop(name).ranks.close()


def with_spread(key: str, values: list[float]) -> dict[str, float]:
    return {key: median(values), f"{key}_least": min(values), f"{key}_most": max(values)}


def take_baseline_turn(
    contender: Contender, baseline: Baseline, workload: Workload, round: int, arguments: argparse.Namespace
) -> None:
    """The first round has the longest samples, and finds its best size. It recomputes only if none fits."""
    ways = [[(rows, recompute) for rows in arguments.rows] for recompute in (False, True)]
    for tried in [[(contender.turns[0]["rows"], contender.turns[0]["recompute"])]] if round else ways:
        turns = [
            contender.call(
                baseline_turn, workload, replace(baseline, recompute=recompute), rows, round, arguments.rounds
            )
            for rows, recompute in tried
        ]
        if any(turns):
            contender.turns.append(max(filter(None, turns), key=lambda turn: turn["tflops_per_rank"]))
            return
