"""What each run's reports and metrics say."""

import json
import os
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from more_itertools import map_reduce

from experiment import Run
from hive_mega.config import STAGES
from hive_mega.eval.exact_match import is_match

ALL = "all"


class Outcome(NamedTuple):
    """Accuracies and shares are in percent."""

    seed: int
    questions: int
    skipped: int  # Rows of the test files that could not be asked.
    accuracy: dict[str, dict[int, float]]  # By test file or ALL, then by depth.
    blind_accuracy: float
    exit_accuracy: float
    mean_exit_depth: float
    exit_depths: dict[int, float]  # The share of the questions that left at each.
    merger_samples: dict[int, list[int]]  # By stage, the samples that trained each merger.


Outcomes = dict[str, list[Outcome]]  # By variant, one for each seed.


def read_outcomes(runs: list[Run]) -> Outcomes:
    return map_reduce(runs, lambda run: run.variant, _read)


def _read(run: Run) -> Outcome:
    sweep, [exiting], [blind] = (
        json.loads(run.answers(test).read_bytes())["results"] for test in ("depths", "early-exit", "blind")
    )
    accuracy: dict[str, dict[int, float]] = defaultdict(dict)
    for result in sweep:
        for group, percent in {ALL: 100 * result["accuracy"], **_accuracy_by_file(result["answers"])}.items():
            accuracy[group][result["depth"]] = percent
    return Outcome(
        run.seed,
        exiting["questions"],
        len(exiting["skipped"]),
        dict(accuracy),
        100 * blind["accuracy"],
        100 * exiting["accuracy"],
        exiting["mean_exit_depth"],
        {int(depth): 100 * count / exiting["questions"] for depth, count in exiting["exit_depths"].items()},
        {stage: _merger_samples(run.stage(stage) / "metrics.jsonl") for stage in STAGES},
    )


def _accuracy_by_file(answers: list[dict[str, Any]]) -> dict[str, float]:
    """Empty if there is only one. Files are named by what their paths do not share."""
    marks = defaultdict(list)
    for answer in answers:
        file = Path(answer["place"].rpartition(":")[0]).absolute()
        marks[file].append(is_match(answer["given"], answer["expected"]))
    if len(marks) == 1:
        return {}
    root = os.path.commonpath(list(marks))
    return {str(file.relative_to(root)): 100 * fmean(right) for file, right in marks.items()}


def _merger_samples(metrics: Path) -> list[int]:
    steps = map(json.loads, metrics.read_bytes().splitlines())
    return np.sum([list(step["merger_samples"].values()) for step in steps], axis=0, dtype=int).tolist()
