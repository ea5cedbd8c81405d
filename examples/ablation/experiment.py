"""Prepares a task's data, then trains and tests each model, all through hive-mega's public functions."""

import json
import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from design import ARMS, HIVE, LOOPED, TRAINING, Arm, Settings, Size, model_settings
from hive_mega import run_evaluation, run_preprocessing, run_training
from hive_mega.config import STAGES, Config, Request
from hive_mega.demo.shell import hive_mega
from hive_mega.generate.decoding import EXIT_THRESHOLD
from tasks import Task

VALIDATIONS = 20


class Run(NamedTuple):
    arm: Arm
    seed: int
    runs: Path

    @property
    def folder(self) -> Path:
        return self.runs / f"{self.arm.name}-seed{self.seed}"

    def stage(self, stage: int) -> Path:
        return self.folder / f"stage{stage}"

    def answers(self, test: str) -> Path:
        return self.folder / f"{test}.json"

    def metrics(self, stage: int) -> list[dict[str, Any]]:
        return [*map(json.loads, (self.stage(stage) / "metrics.jsonl").read_bytes().splitlines())]

    def teraflop(self, stage: int) -> float:
        return sum(step["tflops_per_rank"] * step["step_seconds"] for step in self.metrics(stage))


@dataclass(frozen=True)
class Experiment:
    """On one task. Whatever is already in `folder` is not done again."""

    folder: Path
    size: Size
    task: Task

    @cached_property
    def looped(self) -> Config:
        return Request.parse(self.size.recipe, 3, settings=self._common).outline()

    @property
    def test_depths(self) -> list[int]:
        return sorted({*self.size.test_depths, self.looped.usual_depth})

    def trained_depth(self, arm: Arm) -> int:
        return self.looped.usual_depth if arm.model in (HIVE, LOOPED) else 1

    def runs(self, seeds: int) -> list[Run]:
        return [Run(arm, seed, self.folder / "runs") for arm in ARMS[self.task.name] for seed in range(seeds)]

    def preprocess(self) -> None:
        task = self.task
        # Stage 1 reads both, so that a tokenizer trained on its data knows all the words.
        self._preprocess("stage1", 1, task.captions + task.questions, tokenizer=None)
        for name, stage, files in (
            ("stage2", 2, task.captions),
            ("stage3", 3, task.questions),
            ("valid", 3, task.decisive),
        ):
            self._preprocess(name, stage, files, tokenizer=self._data("stage1"))

    def train_and_test(self, run: Run) -> None:
        """A run that matches another's arithmetic must come after it."""
        run.folder.mkdir(parents=True, exist_ok=True)
        with _logging_to(run.folder / "log.txt"):
            for stage in STAGES:
                if not (run.stage(stage) / "finished").exists():
                    run_training(self.size.recipe, stage, self._training(run, stage))
            self._test(run)

    def draw_latents(self) -> None:
        """The paper's figures of one prompt's states, for the first seed."""
        runs = [run for run in self.runs(1) if run.arm in (Arm(LOOPED), Arm(HIVE))]
        models = (*(run.stage(3) for run in runs), "--labels", *(run.arm.name for run in runs))
        images = ("--images", self.task.images) if self.task.images else ()
        questions = ("--input", self.task.held_out[-1], *images, "--limit", 16)
        analysis = self.folder / "runs" / "analysis"
        output = ("--depths", max(self.test_depths), "--output", analysis)
        with (self.folder / "runs" / "latents.txt").open("w", encoding="utf-8") as log:
            hive_mega("analyze", *models, *questions, *output, log=log)
        for name in ("convergence.png", "trajectories.png"):
            (analysis / name).replace(self.folder.parent / name)
        shutil.rmtree(analysis)  # Its other figures are of these few questions only.

    @property
    def _common(self) -> Settings:
        return TRAINING | self.size.settings | {"train.global_batch": self.size.batch} | self.task.settings

    def _settings(self, stage: int) -> Settings:
        settings = self._common
        if self.task.encoder:
            settings["model.vision_init"] = self.task.encoder
            if Request.parse(self.size.recipe, stage, settings=self._common).outline().train.trains_encoder:
                settings["train.parts"] = "all_but_encoder"
        if stage > 1:  # It takes these from the one before.
            return {
                key: each
                for key, each in settings.items()
                if key not in ("model.vision_init", "model.fresh_adapter")
            }
        return settings

    def _training(self, run: Run, stage: int) -> Settings:
        steps = self.size.steps[self.task.name][stage - 1]
        if run.arm.matches:
            dearer, cheaper = (run._replace(arm=Arm(model)) for model in (run.arm.matches, run.arm.model))
            steps = math.ceil(steps * dearer.teraflop(stage) / cheaper.teraflop(stage))
        settings = self._settings(stage) | model_settings(run.arm.model, self.looped)
        settings |= {
            "data.train": self._data(f"stage{stage}"),
            "run.dir": run.stage(stage),
            "run.seed": run.seed,
        }
        settings |= {"train.steps": steps, "checkpoint.keep": 1}
        settings |= {"model.init": run.stage(stage - 1)} if stage > 1 else {}
        watched = {
            "valid.every": math.ceil(steps / VALIDATIONS),
            "valid.depths": [self.trained_depth(run.arm)],
        }
        return settings | (
            watched | {"data.valid": self._data("valid"), "valid.answers": 0} if stage == 3 else {}
        )

    def _test(self, run: Run) -> None:
        depth = self.trained_depth(run.arm)
        tests: dict[str, dict[str, Any]] = {"blind": {"depths": depth, "shuffle_images": True}}
        tests["depths"] = {"depths": self.test_depths if depth > 1 else 1}
        if depth > 1:
            tests["early-exit"] = {"depths": self.size.exit_limit, "early_exit": EXIT_THRESHOLD}
        for test, options in tests.items():
            if not run.answers(test).exists():
                draft = run.answers("unfinished")  # The report is written depth by depth.
                run_evaluation(
                    run.stage(3), input=self.task.held_out, images=self.task.images, json=draft, **options
                )
                draft.rename(run.answers(test))

    def _preprocess(self, name: str, stage: int, files: list[Path], tokenizer: Path | None) -> None:
        if not (output := self._data(name)).exists():
            options: Settings = {"input": files, "images": self.task.images, "tokenizer": tokenizer}
            run_preprocessing(self.size.recipe, stage, self._settings(stage), output=output, **options)

    def _data(self, name: str) -> Path:
        return self.folder / "data" / name


@contextmanager
def _logging_to(file: Path) -> Iterator[None]:
    log, handler = logging.getLogger("hive_mega"), logging.FileHandler(file, encoding="utf-8")
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
