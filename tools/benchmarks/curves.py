"""A run's held-out loss against its time, and when that comes down to a target."""

import json
import logging
import math
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from more_itertools import one

from hive_mega import run_training


class Point(NamedTuple):
    loss: float
    steps: float
    seconds: float  # Of the steps alone. Validating is the measurement, and starting costs all the same.
    teraflop: float


NEVER = Point(*[math.inf] * 4)
Curve = list[Point]


class _ReachedError(Exception):
    pass


def train_curve(folder: Path, recipe: str, settings: dict[str, Any], target: float) -> Curve:
    """It stops at the target. A curve that `folder` holds is used again, if it goes far enough."""
    run = folder / xxhash.xxh3_64_hexdigest(json.dumps([recipe, settings], sort_keys=True).encode())
    record, curve, spent = run.with_suffix(".json"), Curve(), [0.0, 0.0]
    if record.exists():
        known = [Point(*point) for point in json.loads(record.read_bytes())["curve"]]
        if known[-1].steps == settings["train.steps"] or reaching(known, target) != NEVER:
            return known

    def note(metrics: dict[str, Any]) -> None:
        spent[0] += metrics["step_seconds"]
        spent[1] += metrics["step_seconds"] * metrics["tflops_per_rank"]
        if "valid_loss" in metrics:
            curve.append(Point(one(metrics["valid_loss"].values()) or math.inf, metrics["step"], *spent))
            if curve[-1].loss <= target:
                raise _ReachedError

    logging.getLogger("hive_mega").setLevel(logging.WARNING)
    shutil.rmtree(run, ignore_errors=True)
    with suppress(_ReachedError):
        run_training(recipe, 3, settings | {"run.dir": run}, on_step=note)
    shutil.rmtree(run)
    record.write_text(json.dumps({"settings": settings, "curve": curve}), encoding="utf-8")
    return curve


def least_loss(curve: Curve) -> float:
    return min(point.loss for point in curve)


def reaching(curve: Curve, target: float) -> Point:
    """The first time, on the line between the two validations around it."""
    for before, after in zip([None, *curve], curve, strict=False):
        if after.loss <= target:
            if before is None or not math.isfinite(before.loss):
                return after
            share = (before.loss - target) / (before.loss - after.loss)
            return Point(*(old + share * (new - old) for old, new in zip(before, after, strict=True)))
    return NEVER
