"""The time to one held-out loss, by the paper's method and by ours, with each ingredient's share."""

import argparse
import json
import logging
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, product
from operator import or_
from pathlib import Path
from statistics import median
from typing import Any

from more_itertools import chunked

from benchmarks.curves import Curve, Point, least_loss, reaching, train_curve
from benchmarks.decode import device_name
from benchmarks.train import with_spread
from hive_mega import run_preprocessing
from hive_mega.config import Request, load_config, settings_of
from hive_mega.demo.chains import SMALL_CHAINS, SMALL_TILES
from hive_mega.demo.conversations import write_scenes
from hive_mega.demo.folder import claim_folder
from hive_mega.demo.workers import run_workers
from hive_mega.errors import UserError
from hive_mega.paths import local_path

log = logging.getLogger("hive_mega.benchmark")

Settings = dict[str, Any]

INGREDIENTS: dict[str, Settings] = {
    "muon": {"train.optimizer": "muon"},
    "ramp": {"depth.ramp": 0.75},
    "identity": {"model.fresh_adapter": "identity"},
    "cues": {"model.vision.cues": "persistent"},
    "wsd": {"train.schedule": "wsd"},
    "least": {"depth.least": 3},
}
OURS = ("muon", "ramp")
_PAPERS = settings_of(load_config("paper", 3))
PAPER = {key: _PAPERS[key] for ingredient in INGREDIENTS.values() for key in ingredient}
SET_HERE = (
    *PAPER,
    "train.lr",
    "train.steps",
    "train.epochs",
    "data.train",
    "data.valid",
    "run.seed",
    "run.dir",
)
TRIAL_SEED = 0
VALIDATIONS = 25
HELD_OUT_SCENES = 192
MOST_HELD_OUT = 2**18  # So all: the seed would choose among them.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for both sides")
    add("--recipe", default="tiny")
    add("--input", nargs="+", help="real conversations, instead of drawn scenes")
    add("--valid-share", type=float, default=0.03, help="how much of --input is held out")
    add("--steps", type=int, default=2000, help="the length of every run's schedule")
    add("--rates", type=float, nargs="+", default=[5e-4, 1.5e-3, 4.5e-3], help="each side tries these")
    add("--seeds", type=int, default=3)
    add("--ours", nargs="+", choices=INGREDIENTS, default=OURS, help="they are added in this order")
    add("--also", nargs="*", choices=INGREDIENTS, help="each is tried on top (default: the others)")
    add("--jobs", type=int, help="runs at once (default: one a core, or one on a GPU)")
    add("--output", type=local_path, metavar="DIR", help="keeps the data and the curves, for another call")


@dataclass(frozen=True)
class Runs:
    pool: Executor
    train: Callable[[Settings, float], Curve]

    def curves(self, methods: Iterable[Settings], seeds: Sequence[int], target: float) -> list[list[Curve]]:
        """For each method, one for each seed."""
        runs = [method | {"run.seed": seed} for method, seed in product(methods, seeds)]
        curves = []
        for settings, curve in zip(runs, self.pool.map(self.train, runs, [target] * len(runs)), strict=True):
            own = " ".join(f"{key}={value}" for key, value in settings.items() if value != PAPER.get(key))
            log.info("%s: loss %.4f after %d steps, %.0f s", own, *curve[-1][:3])
            curves.append(curve)
        return [*chunked(curves, len(seeds))]

    def trials(self, method: Settings, rates: list[float], target: float) -> dict[float, Curve]:
        curves = self.curves([method | {"train.lr": rate} for rate in rates], [TRIAL_SEED], target)
        return {rate: curve for rate, [curve] in zip(rates, curves, strict=True)}


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if min(arguments.steps, arguments.seeds, 1 if arguments.jobs is None else arguments.jobs) < 1:
        raise UserError("--steps, --seeds and --jobs must be at least 1")
    given = Request.parse(arguments.recipe, 3, overrides=arguments.overrides).given
    if taken := [key for key in given if key in SET_HERE or key.startswith("valid.")]:
        raise UserError(f"the benchmark sets {taken[0]} itself; see --ours, --rates and --steps")
    with tempfile.TemporaryDirectory() as scratch, run_workers(arguments.jobs) as pool:
        folder = (arguments.output or Path(scratch)).absolute()
        common = _prepare(arguments, {**given}, folder)
        runs = Runs(pool, partial(_train, folder, arguments.recipe, common))
        return {"device": device_name(), **_race(runs, arguments)}


def _train(folder: Path, recipe: str, common: Settings, own: Settings, target: float) -> Curve:
    return train_curve(folder, recipe, common | own, target)


def _prepare(arguments: argparse.Namespace, given: Settings, folder: Path) -> Settings:
    """Makes the data, and returns the settings that all runs share."""
    settings = given if arguments.input else SMALL_TILES | given
    config, data = Request.parse(arguments.recipe, 3, settings=settings).config(), folder / "data"
    deciding = [
        arguments.recipe,
        arguments.overrides,
        arguments.input,
        arguments.valid_share,
        arguments.steps,
    ]
    claim_folder(folder, "learn.txt", json.dumps(deciding))
    if not data.exists():
        inputs, share = arguments.input, arguments.valid_share
        if not inputs:
            count = arguments.steps * config.train.global_batch + HELD_OUT_SCENES
            inputs, share = [folder / "captions.json", folder / "questions.json"], HELD_OUT_SCENES / count
            for file, draw in zip(inputs, (SMALL_CHAINS.caption, SMALL_CHAINS.question), strict=True):
                write_scenes(file, count // 2, draw)
        run_preprocessing(arguments.recipe, 3, settings, input=inputs, output=data, valid_share=share)
    return {
        "checkpoint.every": 0,
        **settings,
        **{"data.train": str(data), "data.valid": str(data / "valid"), "train.steps": arguments.steps},
        **{"valid.every": math.ceil(arguments.steps / VALIDATIONS), "valid.depths": [config.usual_depth]},
        **{"valid.samples": MOST_HELD_OUT, "valid.probes": 0, "valid.answers": 0},
    }


def _race(runs: Runs, arguments: argparse.Namespace) -> dict[str, Any]:
    """The paper's method runs to its end, which sets the loss that the others must reach."""
    seeds, names = range(TRIAL_SEED + 1, TRIAL_SEED + 1 + arguments.seeds), arguments.ours
    their_trials = runs.trials(PAPER, arguments.rates, 0)
    their_rate = min(their_trials, key=lambda rate: least_loss(their_trials[rate]))
    [theirs] = runs.curves([PAPER | {"train.lr": their_rate}], seeds, 0)
    target = max(map(least_loss, theirs))

    ladder = [*accumulate((INGREDIENTS[name] for name in names), or_, initial=PAPER)][1:]
    our_trials = runs.trials(
        ladder[-1], arguments.rates, trial_target := least_loss(their_trials[their_rate])
    )
    times = {rate: reaching(curve, trial_target).seconds for rate, curve in our_trials.items()}
    our_rate = min(times, key=lambda rate: (times[rate], least_loss(our_trials[rate])))
    others = [name for name in INGREDIENTS if name not in names] if arguments.also is None else arguments.also
    methods = [*ladder, *(ladder[-1] | INGREDIENTS[name] for name in others)]
    curves = runs.curves([method | {"train.lr": our_rate} for method in methods], seeds, target)

    paper, *reached = ([reaching(curve, target) for curve in by_seed] for by_seed in (theirs, *curves))
    shares = [_figures(each, paper) for each in reached]
    return {
        "target_loss": target,
        "paper": {
            "lr": their_rate,
            "trial_losses": {f"{rate:g}": least_loss(curve) for rate, curve in their_trials.items()},
            **_figures(paper),
        },
        "ours": {
            "lr": our_rate,
            "trial_seconds": _finite({f"{rate:g}": seconds for rate, seconds in times.items()}),
            **shares[len(names) - 1],
        },
        "up_to": dict(zip(names, shares, strict=False)),
        "ours_with": dict(zip(others, shares[len(names) :], strict=True)),
    }


def _figures(by_seed: list[Point], paper: list[Point] | None = None) -> dict[str, Any]:
    figures = with_spread("seconds", [point.seconds for point in by_seed])
    figures["steps"] = median(point.steps for point in by_seed)
    if paper:
        pairs = [*zip(by_seed, paper, strict=True)]
        figures |= with_spread("time_share", [own.seconds / theirs.seconds for own, theirs in pairs])
        figures["arithmetic_share"] = median(own.teraflop / theirs.teraflop for own, theirs in pairs)
    return _finite(figures)


def _finite(figures: Mapping[str, float]) -> dict[str, Any]:
    return {key: value if math.isfinite(value) else "not reached" for key, value in figures.items()}
