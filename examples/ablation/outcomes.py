"""What each run's reports and metrics say."""

import json
import os
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from more_itertools import map_reduce, one

from experiment import Experiment, Run
from hive_mega.config import STAGES
from hive_mega.eval.metrics import exact_match

ALL = "all"


class Outcome(NamedTuple):
    """Accuracies and shares are in percent."""

    seed: int
    steps: int
    teraflop: float
    questions: int
    skipped: int  # Rows of the test files that could not be asked.
    depth: int  # The one that it was trained for.
    accuracy: dict[str, dict[int, float]]  # By test file or ALL, then by depth.
    decisive: dict[int, float]  # The one of these that the verdicts rest on.
    blind_accuracy: float
    learning: dict[int, float]  # That accuracy, by step of stage 3.
    climb: float  # Its gain from the third quarter to the last of the steps at a level learning rate.
    early_exit: dict[str, Any] | None  # The result of `eval`, if it has a loop.
    merger_samples: dict[int, list[int]]  # By stage, the samples that trained each merger.


Outcomes = dict[str, list[Outcome]]  # By arm, one for each seed.


def read_outcomes(experiment: Experiment, seeds: int) -> Outcomes:
    return map_reduce(experiment.runs(seeds), lambda run: run.arm.name, lambda run: _read(experiment, run))


def _read(experiment: Experiment, run: Run) -> Outcome:
    def results(test: str) -> list[dict[str, Any]]:
        return json.loads(run.answers(test).read_bytes())["results"]

    accuracy: dict[str, dict[int, float]] = defaultdict(dict)
    for result in results("depths"):
        for group, percent in {ALL: 100 * result["accuracy"], **_accuracy_by_file(result["answers"])}.items():
            accuracy[group][result["depth"]] = percent
    task, depth, [blind] = experiment.task, experiment.trained_depth(run.arm), results("blind")
    stages = {stage: run.metrics(stage) for stage in STAGES}
    learning = {
        step["step"]: 100 * one(step["valid_accuracy"].values())
        for step in stages[3]
        if "valid_accuracy" in step
    }
    exiting = one(results("early-exit")) if depth > 1 else None
    return Outcome(
        run.seed,
        sum(map(len, stages.values())),
        sum(map(run.teraflop, STAGES)),
        blind["questions"],
        len(blind["skipped"]),
        depth,
        dict(accuracy),
        accuracy[ALL if task.decisive == task.held_out else one(task.decisive).name],
        100 * blind["accuracy"],
        learning,
        climb(learning, level_share=1 - experiment.looped.train.decay),
        exiting and {key: exiting[key] for key in ("accuracy", "mean_exit_depth", "exit_depths")},
        {
            stage: np.sum([[*step["merger_samples"].values()] for step in steps], axis=0, dtype=int).tolist()
            for stage, steps in stages.items()
        },
    )


def climb(learning: dict[int, float], level_share: float) -> float:
    """A run that is too short to have both quarters counts as climbing all the way."""
    quarter = level_share * max(learning) / 4
    third, last = (
        [percent for step, percent in learning.items() if index * quarter < step <= (index + 1) * quarter]
        for index in (2, 3)
    )
    return fmean(last) - fmean(third) if third and last else 100


def _accuracy_by_file(answers: list[dict[str, Any]]) -> dict[str, float]:
    """Empty if there is only one. Files are named by what their paths do not share."""
    marks = defaultdict(list)
    for answer in answers:
        file = Path(answer["place"].rpartition(":")[0]).absolute()
        marks[file].append(exact_match(answer["given"], answer["expected"]))
    if len(marks) == 1:
        return {}
    root = os.path.commonpath(list(marks))
    return {str(file.relative_to(root)): 100 * fmean(right) for file, right in marks.items()}
