"""The ablation's figures. Lines and bars are means over the seeds; bands and whiskers span all of them."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hive_mega.eval.figures import mark_depths, plain
from outcomes import ALL, Outcomes
from sizes import BASELINE, VARIANTS, Size

COLOURS = dict(zip(VARIANTS, ("0.45", "C0", "C1"), strict=True))


def draw_figures(outcomes: Outcomes, size: Size, folder: Path) -> None:
    for draw in (accuracy, exit_depths, merger_samples):
        draw(outcomes, size).savefig(folder / f"{draw.__name__}.png", dpi=100)


def accuracy(outcomes: Outcomes, size: Size) -> Figure:
    groups, depths = list(outcomes[BASELINE][0].accuracy), size.test_depths
    figure = Figure((1 + 2.8 * len(groups), 3.2), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    for axes, group in zip(panels, groups, strict=True):
        for variant, seeds in outcomes.items():
            percents = np.array([[seed.accuracy[group][depth] for depth in depths] for seed in seeds])
            axes.plot(depths, percents.mean(0), "o-", color=COLOURS[variant], markersize=4, label=variant)
            axes.fill_between(depths, percents.min(0), percents.max(0), color=COLOURS[variant], alpha=0.15)
        mark_depths(axes, depths)
        axes.set(title="all questions" if group == ALL else plain(group), xlabel="test depth", ylim=(0, 102))
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("accuracy (%)")
    panels[0].legend()
    return figure


def exit_depths(outcomes: Outcomes, size: Size) -> Figure:
    figure = Figure((6, 3.2), layout="constrained")
    axes = figure.subplots()
    recurrent = {variant: seeds for variant, seeds in outcomes.items() if variant != BASELINE}
    deepest = max(depth for seeds in recurrent.values() for seed in seeds for depth in seed.exit_depths)
    depths = np.arange(1, deepest + 1)
    for offset, (variant, seeds) in zip((-0.2, 0.2), recurrent.items(), strict=True):
        shares = np.array([[seed.exit_depths.get(depth, 0) for depth in depths.tolist()] for seed in seeds])
        label = f"{variant}: mean {np.mean([seed.mean_exit_depth for seed in seeds]):.1f}"
        axes.bar(
            depths + offset, shares.mean(0), 0.4, yerr=_whiskers(shares), color=COLOURS[variant], label=label
        )
    axes.set(xlabel=f"exit depth (at most {size.exit_limit})", ylabel="questions (%)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def merger_samples(outcomes: Outcomes, size: Size) -> Figure:
    figure = Figure((6, 3.2), layout="constrained")
    axes = figure.subplots()
    for stage, steps in enumerate(size.steps, 1):
        samples = steps * size.batch
        shares = 100 * np.array([seed.merger_samples[stage] for seed in outcomes["HIVE"]]) / samples
        mergers = np.arange(shares.shape[1]) + 1
        label = f"stage {stage}: {samples:,} samples"
        axes.bar(mergers + 0.27 * (stage - 2), shares.mean(0), 0.27, yerr=_whiskers(shares), label=label)
    axes.set(xlabel="HIVE's cue merger", ylabel="samples that trained it (%)", xticks=mergers)
    figure.legend(loc="outside upper center", ncols=3, fontsize="small")
    return figure


def _whiskers(by_seed: np.ndarray) -> np.ndarray:
    return np.abs([by_seed.min(0), by_seed.max(0)] - by_seed.mean(0))
