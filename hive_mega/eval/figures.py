"""The paper's four figures, for one model or several side by side."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from hive_mega.eval.latents import IMAGE
from hive_mega.eval.paper import BENCHMARKS
from hive_mega.eval.results import title

Studies = Mapping[str, Mapping[str, Any]]  # By label: a model's "results" and "latents".

PANEL = (4.8, 3.6)
MOST_LABELS = 70


def draw_figures(studies: Studies, folder: Path) -> list[Path]:
    figures = {
        "accuracy": accuracy,
        "exit_depths": exit_depths,
        "convergence": convergence,
        "trajectories": trajectories,
    }
    for name, draw in figures.items():
        draw(studies).savefig(folder / f"{name}.png", dpi=140)
    return [folder / f"{name}.png" for name in figures]


def accuracy(studies: Studies) -> Figure:
    figure, panels = _panel_per_task(studies)
    for task, axes in panels.items():
        for index, (label, study) in enumerate(studies.items()):
            fixed, adaptive = _split(study, task)
            depths = [result["depth"] for result in fixed]
            legend = plain(label) + (f" ({len(adaptive['skipped'])} skipped)" if adaptive["skipped"] else "")
            axes.plot(depths, [100 * result["accuracy"] for result in fixed], f"C{index}o-", label=legend)
            point = adaptive["mean_exit_depth"], 100 * adaptive["accuracy"]
            axes.plot(*point, f"C{index}*", markersize=14, markeredgecolor="white", label="with early exit")
        if task in BENCHMARKS:
            axes.plot(*zip(*BENCHMARKS[task].points_by_depth.items(), strict=True), "kx", label="the paper")
        mark_depths(axes, depths)
        axes.set(xlabel="depth (iterations)", ylabel=f"{adaptive['metric']} (%)")
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])  # From zero, so that noise does not look like a trend.
        axes.grid(alpha=0.25)
        axes.legend(fontsize="small")
    return figure


def exit_depths(studies: Studies) -> Figure:
    figure, panels = _panel_per_task(studies)
    width = 0.84 / len(studies)
    for task, axes in panels.items():
        for index, (label, study) in enumerate(studies.items()):
            result = _split(study, task)[1]
            depths, counts = np.array(list(result["exit_depths"].items()), dtype=int).T
            places = depths + (index - (len(studies) - 1) / 2) * width
            legend = f"{plain(label)}: mean {result['mean_exit_depth']:.1f}"
            axes.bar(places, 100 * counts / counts.sum(), width, color=f"C{index}", label=legend)
        if result["paper_exit_depth"]:
            axes.axvline(result["paper_exit_depth"], color="k", linestyle=":", label="the paper's mean")
        xlabel = f"exit depth of the first token (norm_diff < {result['exit_threshold']})"
        axes.set(xlabel=xlabel, ylabel="questions (%)", xlim=(0, result["depth"] + 1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(fontsize="small")
    return figure


def convergence(studies: Studies) -> Figure:
    figure = Figure((1.2 + 5 * len(studies), 8.5), layout="constrained")
    panels = figure.subplots(1, len(studies), squeeze=False)[0]
    scale = LogNorm(1e-4, 1.5, clip=True)
    for axes, (label, study) in zip(panels, studies.items(), strict=True):
        latents = study["latents"]
        distance, tokens = np.array(latents["distance"]), latents["tokens"]
        # Image tokens are most of a prompt, so together they get only as much height as the text.
        is_image = np.array(tokens) == IMAGE
        edges = np.cumsum([0, *np.where(is_image, min(1, (~is_image).sum() / max(1, is_image.sum())), 1)])
        mesh = axes.pcolormesh(
            np.arange(distance.shape[1] + 1) + 0.5, edges, distance.clip(min=scale.vmin), norm=scale
        )
        text = np.flatnonzero(~is_image)
        ticks = {
            edges[row] + 0.5: _visible(tokens[row]) for row in text[:: math.ceil(len(text) / MOST_LABELS)]
        }
        for start, end in np.flatnonzero(np.diff(is_image, prepend=False, append=False)).reshape(-1, 2):
            ticks[(edges[start] + edges[end]) / 2] = f"{end - start} image tokens"
        axes.set_yticks(list(ticks), ticks.values(), fontsize=7)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(title=plain(label), xlabel="iteration", ylim=(edges[-1], 0))
    meaning = f"distance from the state at iteration {latents['steady_depth']}, over that state's length"
    figure.colorbar(mesh, ax=panels, label=meaning, extend="min", aspect=45)
    return figure


def trajectories(studies: Studies) -> Figure:
    columns = max(len(study["latents"]["paths"]) for study in studies.values())
    figure = Figure((1 + 3.8 * columns, PANEL[1] * len(studies)), layout="constrained")
    panels = figure.subplots(len(studies), columns, squeeze=False)
    for row, (label, study) in zip(panels, studies.items(), strict=True):
        latents = study["latents"]
        for axes, path in zip(row, latents["paths"], strict=False):
            points = np.array(path["points"])[1:]
            axes.plot(*points.T, color="0.7", linewidth=1, zorder=1)
            dots = axes.scatter(*points.T, c=np.arange(len(points)) + 1, cmap="plasma", norm="log", s=24)
            axes.plot(0, 0, "k+", markersize=12)
            for iteration, point in enumerate(points[:3], 1):
                axes.annotate(str(iteration), point, xytext=(4, 4), textcoords="offset points", fontsize=8)
            axes.set_title(
                f"{path['role']}: {_visible(latents['tokens'][path['position']])}", fontsize="medium"
            )
            axes.set(xlabel="first principal direction")
            axes.margins(0.12)
        row[0].set_ylabel(f"{plain(label)}\nsecond principal direction")
    marks = [2**power for power in range(len(points).bit_length())]
    bar = figure.colorbar(
        dots, ax=panels, label="iteration (+ is the steady state)", ticks=marks, format="%d"
    )
    bar.minorticks_off()
    return figure


def mark_depths(axes: Axes, depths: Sequence[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(depths, map(str, depths))
    axes.xaxis.set_minor_locator(NullLocator())


def _panel_per_task(studies: Studies) -> tuple[Figure, dict[str, Axes]]:
    tasks = list(dict.fromkeys(result["task"] for study in studies.values() for result in study["results"]))
    columns = min(4, len(tasks))
    rows = math.ceil(len(tasks) / columns)
    figure = Figure((PANEL[0] * columns, PANEL[1] * rows), layout="constrained")
    return figure, {
        task: figure.add_subplot(rows, columns, place, title=plain(title(task)))
        for place, task in enumerate(tasks, 1)
    }


def _split(study: Mapping[str, Any], task: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A task's results at the fixed depths, and the one with early exit."""
    *fixed, adaptive = (result for result in study["results"] if result["task"] == task)
    return fixed, adaptive


def _visible(token: str) -> str:
    """White space, and the letters that matplotlib's font lacks, as escapes."""
    return plain(token.encode("unicode_escape").decode().replace(" ", "\N{OPEN BOX}"))


def plain(text: str) -> str:
    """matplotlib would read what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")
