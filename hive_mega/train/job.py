"""From a user's settings to a job that can run. Whatever can be refused is refused here, before any work."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from hive_mega.config import REQUIRED, Config, ModelConfig, describe_differences, flatten
from hive_mega.data.corpus import Corpus
from hive_mega.data.sample import Encoding
from hive_mega.data.tokenizer import Tokenizer
from hive_mega.errors import UserError
from hive_mega.model.checkpoint import list_checkpoints
from hive_mega.model.fresh import fresh_weights
from hive_mega.model.hive import HiveModel
from hive_mega.model.pretrained import Pretrained, open_pretrained
from hive_mega.model.pretrained_encoder import encoder_settings, encoder_weights
from hive_mega.model.weights import Weights, check_weights
from hive_mega.schedule.layout import Layout, choose_layout
from hive_mega.train.fp8_check import check_fp8_shapes
from hive_mega.train.run_folder import RunFolder

VOCABULARY_MULTIPLE = 128

Resolve = Callable[[Mapping[str, Any]], Config]  # Takes the settings that pretrained weights dictate.


@dataclass(frozen=True)
class Job:
    config: Config
    layout: Layout
    corpus: Corpus
    valid: Corpus | None
    init: Pretrained | None
    run: RunFolder

    @property
    def model(self) -> ModelConfig:
        section, image_token = self.config.model, self.corpus.tokenizer.special.image
        return ModelConfig(backbone=section.backbone, vision=section.vision, image_token=image_token)

    @property
    def steps(self) -> int:
        return self.config.train.steps_on(len(self.corpus))

    def initial_weights(self, device: torch.device) -> Weights:
        config = self.config
        weights = dict(
            fresh_weights(self.model, config.depth.fixed or config.depth.mean, config.run.seed, device)
        )
        if config.model.vision_init and not (self.init and self.init.config.vision):
            weights |= encoder_weights(config.model.vision_init, config.model.vision)
        if self.init:
            check_weights(self.init.weights, HiveModel.on_meta(self.init.config))
            weights |= self.init.weights
        return weights


def prepare_job(resolve: Resolve, ranks: int) -> Job:
    config = resolve({})
    if config.data.train is None or config.run.dir is None:
        raise UserError("data.train=DATA and run.dir=RUN are both needed")
    corpus = Corpus(config.data.train, config.data)
    valid = Corpus(config.data.valid, config.data) if config.data.valid else None
    run = RunFolder(Path(config.run.dir))

    # A run that resumes needs nothing of what it started from.
    resuming = bool(list_checkpoints(run.path))
    if config.model.init and Path(config.model.init).resolve() == run.path.resolve():
        raise UserError("model.init is run.dir; a new stage needs a folder of its own")
    init = None if resuming else _open_init(config)
    dictated = run.model_settings() if resuming else _dictated_settings(config, init)
    config = resolve({"model.backbone.vocab_size": vocabulary_rows(config, corpus), **dictated})
    if differences := describe_differences(dictated, flatten(config.model_dump(mode="json"))):
        weights = f"the weights in {run.path}" if resuming else "the weights to start from"
        raise UserError(f"{weights} have another shape: their {differences}")

    parallel, backbone = config.parallel, config.model.backbone
    layout = choose_layout(
        ranks, parallel.tensor, parallel.pipeline, backbone, parallel.placement == "literal"
    )
    if config.uses_fp8:
        check_fp8_shapes(backbone, layout.tensor)
    _check_data(config, corpus, valid, init)
    if config.run.wandb and not find_spec("wandb"):
        raise UserError("run.wandb needs Weights & Biases: pip install wandb")
    run.check_continues(config, corpus.fingerprint)
    job = Job(config, layout, corpus, valid, init, run)
    if (reached := run.reached_step()) > job.steps:
        raise UserError(f"{run.path} is at step {reached}, past the {job.steps} steps asked for")
    return job


def vocabulary_rows(config: Config, corpus: Corpus) -> int:
    fitted = math.ceil(corpus.tokenizer.vocab_size / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
    return config.model.backbone.vocab_size or fitted


def _open_init(config: Config) -> Pretrained | None:
    if config.model.init == REQUIRED:
        raise UserError("this stage continues the one before: add model.init=ITS_RUN")
    if not config.model.init:
        return None
    init = open_pretrained(config.model.init)
    if RunFolder(Path(config.model.init)).is_unfinished():
        raise UserError(
            f"{config.model.init} has not finished; to start from it anyway, use model.init={init.folder}"
        )
    return init


def _dictated_settings(config: Config, init: Pretrained | None) -> dict[str, Any]:
    shape = (
        init.config.model_dump(mode="json", include={"backbone", "vision"}, exclude_none=True) if init else {}
    )
    if config.model.vision_init and "vision" not in shape:
        shape["vision"] = encoder_settings(config.model.vision_init)
    return flatten(shape, "model.")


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
