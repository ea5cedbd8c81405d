"""The ablation's tables, as Markdown, with the numbers and the figures beside them."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

from tabulate import tabulate

from design import FLAT, HIVE
from experiment import Experiment
from figures import draw_figures
from forgetting import PROBES
from outcomes import Outcome, Outcomes, read_outcomes
from verdicts import Claim, Gain, cue_claims, recurrence_claims

Measure = Callable[[Outcome], float | None]


def write_report(folder: Path, experiments: list[Experiment], seeds: int) -> str:
    by_task = {each.task.name: read_outcomes(each, seeds) for each in experiments}
    claims, tables = [], []
    for experiment, outcomes in zip(experiments, by_task.values(), strict=True):
        encoder = experiment.task.encoder
        probes = json.loads((encoder / PROBES).read_bytes()) if encoder else None
        claims += recurrence_claims(outcomes) if FLAT in outcomes else []
        claims += cue_claims(outcomes, probes) if HIVE in outcomes else []
        tables += _describe(experiment, outcomes)
        if probes:
            read = ", ".join(f"{percent:.1f}% from block {block}" for block, percent in probes.items())
            tables.append(f"A probe reads the dot: {read}.")
    verdicts = _markdown(["Claim", "Verdict", "Gain", "Positive control"], map(_judge, claims))
    heading = f"Seeds: {seeds}. Each figure is their mean, with the lowest and the highest."
    numbers = {
        task: {arm: [seed._asdict() for seed in by_seed] for arm, by_seed in outcomes.items()}
        for task, outcomes in by_task.items()
    }
    (folder / "results.json").write_text(json.dumps(numbers, indent=1), encoding="utf-8")
    (folder / "results.md").write_text(
        report := "\n\n".join([heading, verdicts, *tables]) + "\n", encoding="utf-8"
    )
    draw_figures(by_task, folder)
    return report


def _judge(claim: Claim) -> list[str]:
    def shown(gain: Gain) -> str:
        return f"{gain.title}: {_spread(gain.by_seed)}"

    verdict, reason = claim.verdict()
    control = shown(claim.control) if claim.control else "none"
    return [claim.title, f"**{verdict}**: {reason}", "; ".join(map(shown, claim.gains)), control]


def _describe(experiment: Experiment, outcomes: Outcomes) -> list[str]:
    def in_file(group: str) -> Measure:
        return lambda seed: seed.accuracy[group][seed.depth]

    def at_depth(depth: int) -> Measure:
        return lambda seed: seed.decisive.get(depth)

    def exiting(key: str, factor: int = 1) -> Measure:
        return lambda seed: factor * seed.early_exit[key] if seed.early_exit else None

    first, name = next(iter(outcomes.values()))[0], experiment.task.name
    measures: dict[str, Measure] = {
        **{f"Accuracy (%), {group}".replace("|", r"\|"): in_file(group) for group in first.accuracy},
        "All, with shuffled images": lambda seed: seed.blind_accuracy,
        "All, with early exit": exiting("accuracy", 100),
        "Mean exit depth": exiting("mean_exit_depth"),
        **{f"Decisive questions at depth {depth}": at_depth(depth) for depth in experiment.test_depths},
        "Their late climb": lambda seed: seed.climb,
        "Steps": lambda seed: seed.steps,
        "TFLOP": lambda seed: seed.teraflop,
    }
    rows = (
        [title, *(_spread(map(measure, seeds)) for seeds in outcomes.values())]
        for title, measure in measures.items()
    )
    asked = f"Task `{name}`: {first.questions:,} questions were asked, and {first.skipped:,} skipped."
    return [asked, _markdown([name, *outcomes], rows)]


def _markdown(headers: list[str], rows: Iterable[list[str]]) -> str:
    return tabulate([*rows], headers, "github", disable_numparse=True)


def _spread(by_seed: Iterable[float | None]) -> str:
    if not (values := [each for each in by_seed if each is not None]):
        return ""
    mean, least, most = (
        f"{each:,.1f}".removesuffix(".0") for each in (fmean(values), min(values), max(values))
    )
    return mean if least == most else f"{mean} ({least} to {most})"
