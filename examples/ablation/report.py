"""The ablation's tables, as Markdown, with the numbers and the figures beside them."""

import json
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean

from tabulate import tabulate

from experiment import Experiment, Run
from figures import draw_figures
from outcomes import ALL, Outcome, read_outcomes

Measure = Callable[[str, Outcome], float]  # Of a variant's run.


def write_report(experiment: Experiment, runs: list[Run]) -> str:
    outcomes, folder, size = read_outcomes(runs), experiment.folder, experiment.size

    def at(group: str, depth: int | None = None) -> Measure:
        return lambda variant, seed: seed.accuracy[group][depth or experiment.trained_depth(variant)]

    def table(title: str, measures: Mapping[str, Measure]) -> str:
        rows = [
            [name, *(_spread(measure(variant, seed) for seed in outcomes[variant]) for variant in outcomes)]
            for name, measure in measures.items()
        ]
        return tabulate(rows, [title, *outcomes], "github", disable_numparse=True) + "\n"

    seeds = outcomes["HIVE"]
    as_trained = {group.replace("|", r"\|"): at(group) for group in seeds[0].accuracy}
    as_trained["all, with shuffled images"] = lambda _, seed: seed.blind_accuracy
    exiting: dict[str, Measure] = {
        "mean exit depth": lambda _, seed: seed.mean_exit_depth,
        "accuracy (%)": lambda _, seed: seed.exit_accuracy,
    }
    totals = [map(sum, zip(*seed.merger_samples.values(), strict=True)) for seed in seeds]
    mergers = ", ".join(f"{fmean(by_seed):,.0f}" for by_seed in zip(*totals, strict=True))
    parts = [
        f"Seeds: {len(seeds)}. Each cell is their mean, with the lowest and the highest. "
        f"{seeds[0].questions:,} questions were asked, and {seeds[0].skipped:,} skipped.\n",
        table(f"Accuracy (%) at depth {experiment.depth}, or 1 if so trained", as_trained),
        table("Accuracy (%) at test depth", {str(depth): at(ALL, depth) for depth in size.test_depths}),
        table(f"Early exit, within {size.exit_limit} iterations", exiting),
        "HIVE never leaves the loop before its last cue is in; the others may.\n",
        f"Of {sum(size.steps) * size.batch:,} samples, so many trained each cue merger: {mergers}.\n",
    ]
    numbers = {variant: [seed._asdict() for seed in seeds] for variant, seeds in outcomes.items()}
    (folder / "results.json").write_text(json.dumps(numbers, indent=1), encoding="utf-8")
    (folder / "results.md").write_text(report := "\n".join(parts), encoding="utf-8")
    draw_figures(outcomes, size, folder)
    return report


def _spread(by_seed: Iterable[float]) -> str:
    values = list(by_seed)
    return f"{fmean(values):.1f} ({min(values):.1f} to {max(values):.1f})"
