"""The ablation's figures. A line is one seed; bars are means over the seeds, and whiskers span them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from design import ARMS, HIVE, LOOPED, OWN
from hive_mega.eval.figures import mark_depths
from outcomes import Outcome, Outcomes

COLOURS = {arm.name: f"C{index}" for index, arm in enumerate(ARMS[OWN])}


def draw_figures(by_task: dict[str, Outcomes], folder: Path) -> None:
    [cued] = (outcomes for outcomes in by_task.values() if HIVE in outcomes)
    figures = {
        "accuracy": _accuracy(by_task),
        "learning": _lines(by_task, lambda seed: seed.learning, "step of stage 3", "-"),
        "exit_depths": _exit_depths(cued),
        "merger_samples": _merger_samples(cued[HIVE]),
    }
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=100)


def _accuracy(by_task: dict[str, Outcomes]) -> Figure:
    figure = _lines(by_task, lambda seed: seed.decisive, "test depth", "o-")
    for axes, outcomes in zip(figure.axes, by_task.values(), strict=True):
        mark_depths(axes, [*outcomes[LOOPED][0].decisive])
    return figure


def _lines(
    by_task: dict[str, Outcomes], of: Callable[[Outcome], dict[int, float]], x: str, style: str
) -> Figure:
    figure = Figure((1 + 4.5 * len(by_task), 3.4), layout="constrained")
    panels = figure.subplots(1, len(by_task), sharey=True, squeeze=False)[0]
    for axes, (task, outcomes) in zip(panels, by_task.items(), strict=True):
        for arm, seeds in outcomes.items():
            for seed in seeds:
                label = None if seed.seed else arm
                axes.plot(
                    [*of(seed)], [*of(seed).values()], style, color=COLOURS[arm], label=label, lw=1, ms=3
                )
        axes.set(title=task, xlabel=x, ylim=(0, 102))
        axes.grid(alpha=0.25)
        axes.legend(fontsize="small")
    panels[0].set_ylabel("decisive questions right (%)")
    return figure


def _exit_depths(outcomes: Outcomes) -> Figure:
    figure = Figure((6, 3.2), layout="constrained")
    axes = figure.subplots()
    counts = {
        arm: [(seed.early_exit or {})["exit_depths"] for seed in outcomes[arm]] for arm in (LOOPED, HIVE)
    }
    depths = np.arange(
        1, max(int(depth) for seeds in counts.values() for seed in seeds for depth in seed) + 1
    )
    for offset, (arm, seeds) in zip((-0.2, 0.2), counts.items(), strict=True):
        left = np.array([[seed.get(str(depth), 0) for depth in depths] for seed in seeds])
        shares = 100 * left / left.sum(1, keepdims=True)
        axes.bar(depths + offset, shares.mean(0), 0.4, yerr=_whiskers(shares), color=COLOURS[arm], label=arm)
    axes.set(xlabel="exit depth", ylabel="questions (%)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def _merger_samples(seeds: list[Outcome]) -> Figure:
    figure = Figure((6, 3.2), layout="constrained")
    axes = figure.subplots()
    for stage in seeds[0].merger_samples:
        counts = np.array([seed.merger_samples[stage] for seed in seeds])
        mergers = np.arange(counts.shape[1]) + 1
        axes.bar(
            mergers + 0.27 * (stage - 2), counts.mean(0), 0.27, yerr=_whiskers(counts), label=f"stage {stage}"
        )
    axes.set(xlabel="HIVE's cue merger", ylabel="samples that trained it", xticks=mergers)
    figure.legend(loc="outside upper center", ncols=3, fontsize="small")
    return figure


def _whiskers(by_seed: np.ndarray) -> np.ndarray:
    return np.abs([by_seed.min(0), by_seed.max(0)] - by_seed.mean(0))
