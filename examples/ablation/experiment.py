"""Prepares the data, then trains and tests each model, all through the `hive-mega` command."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hive_mega.config import STAGES
from hive_mega.demo.shell import hive_mega
from hive_mega.errors import UserError
from sizes import BASELINE, VARIANTS, Size


class Inputs(NamedTuple):
    captions: list[Path]
    questions: list[Path]
    held_out: list[Path]
    options: tuple[object, ...] = ()  # For the commands that read them.


class Run(NamedTuple):
    variant: str
    seed: int
    folder: Path

    def stage(self, stage: int) -> Path:
        return self.folder / f"stage{stage}"

    def answers(self, test: str) -> Path:
        return self.folder / f"{test}.json"


@dataclass(frozen=True)
class Experiment:
    """Whatever is already in `folder` is not done again."""

    folder: Path
    size: Size
    inputs: Inputs
    settings: tuple[str, ...]
    depth: int  # The mean in training, where the recurrent models are compared.

    def runs(self, seeds: int) -> list[Run]:
        return [
            Run(variant, seed, self.folder / "runs" / f"{variant}-seed{seed}")
            for variant in VARIANTS
            for seed in range(seeds)
        ]

    def trained_depth(self, variant: str) -> int:
        return 1 if variant == BASELINE else self.depth

    def preprocess(self) -> None:
        captions, questions, _, options = self.inputs
        # Stage 1 reads both, so that a tokenizer trained on its data knows all the words.
        for stage, files in zip(STAGES, (captions + questions, captions, questions), strict=True):
            tokenizer = ("--tokenizer", self._data(1)) if stage > 1 else ()
            if not self._data(stage).exists():
                arguments = ("--output", self._data(stage), *tokenizer, *options, "--input", *files)
                hive_mega("preprocess", *self._recipe(stage), *arguments)

    def train_and_test(self, run: Run, threads: int) -> None:
        run.folder.mkdir(parents=True, exist_ok=True)
        with (run.folder / "log.txt").open("a", encoding="utf-8") as log:
            command = partial(hive_mega, log=log, threads=threads)
            for stage in STAGES:
                self._train(command, run, stage)
            self._test(command, run)

    def draw_latents(self, runs: list[Run]) -> None:
        """The paper's figures of one prompt's states, for the first seed."""
        compared = [run for run in runs if run.seed == 0 and run.variant != BASELINE]
        models = (*(run.stage(3) for run in compared), "--labels", *(run.variant for run in compared))
        questions = ("--input", self.inputs.held_out[-1], *self.inputs.options, "--limit", 16)
        analysis = self.folder / "runs" / "analysis"
        output = ("--depths", max(self.size.test_depths), "--output", analysis)
        with (self.folder / "runs" / "latents.txt").open("w", encoding="utf-8") as log:
            hive_mega("analyze", *models, *questions, *output, log=log)
        for name in ("convergence.png", "trajectories.png"):
            (analysis / name).replace(self.folder / name)
        shutil.rmtree(analysis)  # Its other figures are of these few questions only.

    def _train(self, command: Callable[..., None], run: Run, stage: int) -> None:
        settings = [f"data.train={self._data(stage)}", f"run.dir={run.stage(stage)}", f"run.seed={run.seed}"]
        settings += [f"train.steps={self.size.steps[stage - 1]}", "checkpoint.keep=1"]
        settings += VARIANTS[run.variant]
        settings += [f"model.init={run.stage(stage - 1)}"] if stage > 1 else []
        finished = run.stage(stage) / "finished"
        if not finished.exists():
            command("train", *self._recipe(stage), *settings)
        if not finished.exists():
            raise UserError(f"{run.stage(stage)} was stopped; the same command continues it")

    def _test(self, command: Callable[..., None], run: Run) -> None:
        tests = {
            "depths": ("--depths", *self.size.test_depths),
            "early-exit": ("--depths", self.size.exit_limit, "--early-exit"),
            "blind": ("--depths", self.trained_depth(run.variant), "--shuffle-images"),
        }
        questions = ("--input", *self.inputs.held_out, *self.inputs.options)
        for test, options in tests.items():
            if not run.answers(test).exists():
                draft = run.answers("unfinished")  # eval writes its report depth by depth.
                command("eval", run.stage(3), *questions, *options, "--json", draft)
                draft.rename(run.answers(test))

    def _data(self, stage: int) -> Path:
        return self.folder / "data" / f"stage{stage}"

    def _recipe(self, stage: int) -> tuple[object, ...]:
        batch = f"train.global_batch={self.size.batch}"
        # Later stages take their encoder from the one before.
        settings = [each for each in self.settings if stage == 1 or not each.startswith("model.vision_init=")]
        return "--recipe", self.size.recipe, "--stage", stage, batch, *settings
