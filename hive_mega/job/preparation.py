"""From a user's settings to a job that can run. Whatever can be refused is refused here, before any work."""

import math
import uuid
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from hive_mega.checkpoint.format import (
    Checkpoint,
    DamagedCheckpoint,
    finished_steps,
    list_checkpoints,
    step_of,
)
from hive_mega.checkpoint.pretrained import Pretrained
from hive_mega.config import Config, ModelConfig, Request, config_from, settings_of
from hive_mega.data.corpus import Corpus
from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.errors import UserError
from hive_mega.job.continuation import Past, find_past
from hive_mega.job.idle import check_all_parts_learn, idle_settings, overruled_recipe
from hive_mega.job.run_folder import RunFolder
from hive_mega.job.run_record import RunRecord
from hive_mega.job.starting_weights import fitted_config, initial_weights, open_init
from hive_mega.model.rules import check_rule
from hive_mega.model.weights import Weights
from hive_mega.planning.layout import Layout, check_fp8_shapes, choose_layout

VOCABULARY_MULTIPLE = 128


@dataclass(frozen=True)
class Job:
    request: Request
    config: Config
    layout: Layout
    corpus: Corpus
    valid: Corpus | None
    init: Pretrained | None  # Only if there is no checkpoint to resume from.
    run: RunFolder
    past: Past | None
    sees: bool  # Whether the model has a vision tower.

    @property
    def model(self) -> ModelConfig:
        section, depth = self.config.model, self.config.usual_depth
        image_token = self.corpus.tokenizer.special.image
        return ModelConfig(
            backbone=section.backbone,
            vision=section.vision if self.sees else None,
            rule=section.rule,
            image_token=image_token,
            depth=depth,
        )

    @property
    def steps(self) -> int:
        return self.config.train.steps_on(len(self.corpus))

    @property
    def own_record(self) -> RunRecord | None:
        """As this job found it in its folder. A new branch has only its parent's."""
        return self.past.record if self.past and self.past.is_own else None

    def notes(self, done: int) -> list[str]:
        """What the user gave to no effect, in a job that goes on after that step."""
        notes = list(idle_settings(self.request, self.config, self.corpus, self.valid, done))
        if (
            self.init
            and not (self.init.config.vision or self.config.model.vision_init)
            and self.corpus.has_images
        ):
            notes.append("model.init has no encoder, so one starts from fresh weights; see model.vision_init")
        if not self.corpus.has_images:
            result = "the vision tower learns nothing" if self.sees else "the model gets no vision tower"
            notes.append(f"{self.config.data.train} has no image, so {result}")
        if self.init and self.init.is_parent and not Tokenizer.is_in(self.init.folder):
            notes.append("model.init has no tokenizer.json, so nothing shows that the data's ids are its own")
        if self.init and self.init.is_parent and not self.config.train.trains_backbone:
            notes.append("train.parts=connectors leaves the adapter at zero, so the loop stays unused")
        if self.past and not self.past.record.stage:
            notes.append("no effect, since the run's record names neither: --recipe, --stage")
        if self.past and (source := self.past.outgrown_init(self.request)):
            notes.append(f"{source} has gone on since this run started from it")
        if overruled := overruled_recipe(self.request, self.config):
            winner = "the run's own values" if self.past else "the weights to start from"
            notes.append(f"no effect in the recipe, since {winner} count: {', '.join(overruled)}")
        if not self.past and (dropped := self._dropped_settings()):
            notes.append(f"an earlier start here took no step, so these do not stand: {', '.join(dropped)}")
        return notes

    def checkpoints(self) -> list[Path]:
        """Those that it may resume from, oldest first."""
        return _checkpoints(self.run, self.config)

    def record(self, done: int) -> RunRecord:
        """For going on after that step."""
        settings, request = settings_of(self.config), self.request
        new = RunRecord(
            id=self.own_record.id if self.own_record else uuid.uuid4().hex,
            data=self.corpus.fingerprint,
            recipe=request.recipe.name,
            own_recipe=request.own_recipe,
            stage=request.stage,
            start=self.init.fingerprint if self.init and not self.past else None,
            settings=settings,
        )
        if not self.past:
            return new
        renewed = {"id", "recipe", "own_recipe"} if self.past.record.stage else {"id"}
        return self.past.record.continued(settings, done).model_copy(update=new.model_dump(include=renewed))

    def initial_weights(self, device: torch.device) -> Weights:
        return initial_weights(self.config, self.model, self.init, device)

    def _dropped_settings(self) -> list[str]:
        if not (written := self.run.written_settings()):
            return []
        earlier, now = settings_of(config_from(written)), settings_of(self.config)
        return [
            f"{key}={old}"
            for key, old in earlier.items()
            if old != now[key] and key not in self.request.given
        ]


def prepare_job(request: Request, ranks: int) -> Job:
    if not (folder := request.setting("run.dir")):
        raise UserError("data.train=DATA and run.dir=RUN are both needed")
    run = RunFolder(Path(folder))
    if (source := request.setting("model.init")) and Path(source).resolve() == run.path.resolve():
        raise UserError("model.init is run.dir; a new stage needs a folder of its own")
    run.check_writable()
    if past := find_past(run, request):
        request = past.with_recipe_edits(request)
    config = past.config(request, ranks) if past else request.outline()
    if config.data.train is None:
        raise UserError("data.train=DATA and run.dir=RUN are both needed")
    corpus = Corpus(config.data.train, config.data)
    valid = Corpus(config.data.valid, config.data) if config.data.valid else None

    # A run that resumes needs nothing of what it started from.
    init = None
    if not _checkpoints(run, config):
        init = past.reopen_init(request) if past else open_init(config.model.init)
    if past:
        past.check_data(corpus.fingerprint, config.data.train)
    else:
        config = fitted_config(request, init, {"model.backbone.vocab_size": vocabulary_rows(config, corpus)})
        check_all_parts_learn(config, corpus)

    if config.context_fault:
        raise UserError(config.context_fault)
    parallel, backbone = config.parallel, config.model.backbone
    layout = choose_layout(
        ranks, parallel.tensor, parallel.pipeline, backbone, parallel.placement == "literal"
    )
    if config.uses_fp8:
        check_fp8_shapes(backbone, layout.tensor)
    check_rule(config.model.rule, backbone.width)
    _check_data(config, corpus, valid, init)
    if config.run.wandb and not find_spec("wandb"):
        raise UserError("run.wandb needs Weights & Biases: pip install wandb")
    has_images = corpus.has_images or bool(valid and valid.has_images)
    job = Job(request, config, layout, corpus, valid, init, run, past, _sees(config, init, run, has_images))
    _check_steps(job)
    return job


def vocabulary_rows(config: Config, corpus: Corpus) -> int:
    fitted = math.ceil(corpus.tokenizer.vocab_size / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
    return config.model.backbone.vocab_size or fitted


def _checkpoints(run: RunFolder, config: Config) -> list[Path]:
    if (own := list_checkpoints(run.path)) or not (source := config.run.branch_from):
        return own
    if not Path(source).is_dir():
        raise UserError(
            f"{run.path} has no checkpoint yet, and {source} is gone; branch anew in another run.dir"
        )
    return [Path(source)]


def _sees(config: Config, init: Pretrained | None, run: RunFolder, has_images: bool) -> bool:
    """A text parent gets a vision tower only with images or an encoder: a random one would be dead weight."""
    if config.model.backbone.family == "huginn":
        return True
    for folder in reversed(_checkpoints(run, config)):
        with suppress(DamagedCheckpoint):  # Resuming names it, and takes the one before.
            if not (vision := Checkpoint(folder).record.model.vision) and has_images:
                raise UserError(f"{run.path} has no vision tower, so data.valid must have no image")
            return bool(vision)
    return bool(not init or init.config.vision or config.model.vision_init or has_images)


def _check_steps(job: Job) -> None:
    run, steps, profiled = job.run, job.steps, job.config.train.profile
    if (reached := run.reached_step()) > steps:
        raise UserError(f"{run.path} is at step {reached}, past the {steps} steps asked for")
    if not reached and job.config.run.branch_from and step_of(Path(job.config.run.branch_from)) >= steps:
        raise UserError(f"run.branch_from leaves none of the {steps} steps to take; raise train.steps")
    if job.past and finished_steps(run.path) == steps:
        job.past.check_finished_alike(job.request, job.config)
    if profiled and profiled > steps and "train.profile" in {*job.request.given, *job.request.own_recipe}:
        raise UserError(f"train.profile={profiled} is past the run's last step, {steps}")


def _check_data(config: Config, corpus: Corpus, valid: Corpus | None, init: Pretrained | None) -> None:
    encoding, rows = Encoding.of(config), config.model.backbone.vocab_rows
    brought = Tokenizer.load(init.folder) if init and Tokenizer.is_in(init.folder) else None
    corpus.check_fits(brought, encoding)
    if valid:
        valid.check_fits(corpus.tokenizer, encoding)
    if corpus.tokenizer.vocab_size > rows:
        raise UserError(
            f"the tokenizer of {config.data.train} has {corpus.tokenizer.vocab_size} tokens, "
            f"the model only {rows}"
        )
