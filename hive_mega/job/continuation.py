"""Going on from a run's past, in its own folder or in a branch: what stands, and what may change."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hive_mega.checkpoint.format import Checkpoint, list_checkpoints
from hive_mega.checkpoint.pretrained import Pretrained
from hive_mega.config import (
    LENGTHS,
    ORIGINS,
    RECIPES,
    Config,
    Request,
    checked_settings,
    describe_differences,
    settings_of,
)
from hive_mega.errors import UserError
from hive_mega.job.run_folder import RunFolder
from hive_mega.job.run_record import RunRecord
from hive_mega.job.starting_weights import fingerprints, open_init
from hive_mega.planning.layout import possible_layouts

# These decide what a step computes, so a run that changed one would be another run.
IDENTITY = (
    *("model.backbone.", "model.vision.", "model.rule", "model.fresh_adapter", "depth."),
    *("train.global_batch", "train.parts", "train.lora_", "run.seed", "data.shuffle_window"),
)
# These change the weights that the remaining steps lead to.
TUNING = (
    *("train.lr", "train.vision_lr_factor", "train.adapter_lr_factor", "train.warmup", "train.betas"),
    *("train.schedule", "train.decay", "train.lr_floor", "train.weight_decay", "train.clip", "precision"),
)
BRANCH_ADVICE = "to go back to one of its checkpoints, add run.branch_from=CHECKPOINT"


@dataclass(frozen=True)
class Past:
    run: RunFolder  # Whose steps they were.
    record: RunRecord
    standing: dict[str, Any]  # The settings that hold where the command is silent.
    is_own: bool = True  # Or else it is a new branch's parent.
    _fingerprints: dict[str, list[str]] = field(default_factory=dict)  # By source.

    def with_recipe_edits(self, request: Request) -> Request:
        """What a recipe file says differently since the last job counts as given now."""
        self._check_stage(request)
        if not (self.record.stage and request.recipe.is_own):
            return request
        then, now = self.record.own_recipe, request.own_recipe
        defaults = settings_of(Config())
        edits = {key: defaults[key] for key in then if key not in now}
        edits |= {key: value for key, value in now.items() if key not in then or value != then[key]}
        if (source := request.setting("model.init")) == self.record.settings["model.init"]:
            edits["model.init"] = source  # So that weights which were made anew under that name are noticed.
        return replace(request, given={**checked_settings(edits), **request.given})

    def config(self, request: Request, ranks: int) -> Config:
        config = request.config(self.standing)
        if not _layout_suits(config, ranks):  # It belonged to the earlier job's ranks.
            left_out = {key: value for key, value in self.standing.items() if not key.startswith("parallel.")}
            config = request.config(left_out)
        settings, old = settings_of(config), self.record.settings
        identity = {key: value for key, value in old.items() if key.startswith(IDENTITY)}
        if "muon" in (old["train.optimizer"], config.train.optimizer):  # The two AdamWs share their state.
            identity["train.optimizer"] = old["train.optimizer"]
        if differences := describe_differences(identity, settings):
            raise self._another_run(differences)
        for key in ORIGINS:
            if settings[key] != old[key] or key in request.given:
                self._check_origin(key, settings[key])
        # The record keeps the names under which they were read.
        return request.changed({key: old[key] for key in ORIGINS}).config(settings)

    def reopen_init(self, request: Request) -> Pretrained | None:
        """For a run that has no checkpoint yet, and so starts over."""
        init = open_init(source := request.given.get("model.init") or self.record.settings["model.init"])
        if init and self.record.start not in (None, init.fingerprint):
            raise self._other_weights(source)
        return init

    def outgrown_init(self, request: Request) -> str | None:
        """The given model.init, if it is a run that has gone on since this one started from it."""
        found = self._weights_in(source) if (source := request.given.get("model.init")) else []
        return source if self.record.start in found and self.record.start != found[-1] else None

    def check_data(self, fingerprint: str, source: str | None) -> None:
        if fingerprint != self.record.data:
            first = self.record.settings["data.train"]
            raise self._another_run(f"data is what {first} held then, and {source} holds other data")

    def check_finished_alike(self, request: Request, config: Config) -> None:
        if source := self.outgrown_init(request):
            raise self._other_weights(source)
        tuning = {key: self.record.settings[key] for key in TUNING}
        if differences := describe_differences(tuning, settings_of(config)):
            raise UserError(
                f"{self.run.path} has finished, and its {differences}. Raise train.steps to go on, or "
                f"choose another run.dir; {BRANCH_ADVICE}"
            )

    def _weights_in(self, source: str) -> list[str]:
        if source not in self._fingerprints:
            self._fingerprints[source] = fingerprints(source)
        return self._fingerprints[source]

    def _check_stage(self, request: Request) -> None:
        known = {"--recipe": self.record.recipe, "--stage": self.record.stage}
        asked = {"--recipe": request.recipe.name, "--stage": request.stage}
        if request.recipe.is_own and self.record.recipe not in RECIPES:  # A file may move.
            del known["--recipe"]
        if self.record.stage and (differences := describe_differences(known, asked)):
            raise self._another_run(differences)
        if not self.record.stage:  # Older records have none, but their settings may be another stage's.
            stages = {
                stage: settings_of(replace(request, stage=stage).config()) for stage in request.recipe.stages
            }
            for key, value in self.record.settings.items():
                fitting = [stage for stage in stages if stages[stage][key] == value]
                if fitting and request.stage not in fitting:
                    raise UserError(
                        f"{self.run.path} seems to hold stage {fitting[0]}, whose {key} is {value}; "
                        f"if it is of stage {request.stage}, add {key}={value}"
                    )

    def _check_origin(self, key: str, source: str | None) -> None:
        """Weights are known by their content, since folders are moved, and made anew under one name."""
        first = self.record.settings[key]
        if key == "model.init" and self.record.start and source and (found := self._weights_in(source)):
            if self.record.start not in found:
                raise self._other_weights(source)
        elif key == "run.branch_from" and source and not first:
            raise UserError(f"a branch needs a run.dir of its own, and {self.run.path} holds a run")
        elif not _same_place(source, first):
            raise self._another_run(f"{key} is {first}, not {source}")

    def _other_weights(self, source: str) -> UserError:
        first = self.record.settings["model.init"]
        return self._another_run(f"model.init was {first} as it was then, and {source} holds other weights")

    def _another_run(self, difference: str) -> UserError:
        if not self.is_own:
            return UserError(f"a branch continues {self.run.path}, and its {difference}; leave that out")
        return UserError(
            f"{self.run.path} holds another run: its {difference}. Leave that out to continue it, or start "
            f"anew in another run.dir" + (f"; {BRANCH_ADVICE}" if "model.init" in difference else "")
        )


def find_past(run: RunFolder, request: Request) -> Past | None:
    if record := run.record():
        return Past(run, record, record.settings | run.written_settings())
    if not (source := request.setting("run.branch_from")):
        return None
    parent = RunFolder(Path(source).absolute().parent.parent)
    if Path(source).absolute() not in list_checkpoints(parent.path) or not (record := parent.record()):
        examples = list_checkpoints(Path(source)) or list_checkpoints(parent.path)
        raise UserError(
            f"run.branch_from={source} is not a checkpoint in a run's folder"
            + (f"; there are {', '.join(map(str, examples[-5:]))}" if examples else "")
        )
    record = record.after(Checkpoint(Path(source)).record.step, (*TUNING, *LENGTHS))
    settings = record.settings | {"run.branch_from": source}
    standing = settings | {"run.dir": request.setting("run.dir")}  # Even if only the recipe names it.
    return Past(parent, record.model_copy(update={"settings": settings}), standing, is_own=False)


def _layout_suits(config: Config, ranks: int) -> bool:
    parallel = config.parallel
    layouts = possible_layouts(ranks, config.model.backbone, parallel.placement == "literal")
    return any((each.tensor, each.stages) == (parallel.tensor, parallel.pipeline) for each in layouts)


def _same_place(first: str | None, second: str | None) -> bool:
    return os.path.realpath(first) == os.path.realpath(second) if first and second else not (first or second)
