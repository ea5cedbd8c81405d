"""A small data set and a model whose every weight matters, with ways to train them and read the result."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from hive_mega import cli
from hive_mega.checkpoint.format import (
    Checkpoint,
    CheckpointRecord,
    find_checkpoint,
    write_array,
    write_index,
)
from hive_mega.config import ModelConfig, load_config
from hive_mega.data.corpus import Corpus
from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.preprocess.passes import preprocess
from hive_mega.model.hive import HiveModel
from hive_mega.model.weights import WHOLE
from tests.support.ranks import run_ranks

# An odd head count and a vocabulary that 3 does not divide, so that tensor-parallel shards are uneven.
SETTINGS = {
    "model.backbone.width": 80,
    "model.backbone.heads": 5,
    "model.backbone.mlp_width": 112,
    "model.backbone.core_blocks": 4,
    "model.backbone.vocab_size": 640,
    "model.vision.tile_size": 32,
    "model.vision.width": 16,
    "model.vision.heads": 2,
    "data.max_tiles": 4,
    "depth.mean": 6,
    "depth.sigma": 0.8,
    "depth.ramp": 0,
    "train.optimizer": "torch",
    "train.steps": 4,
    "train.global_batch": 4,
    "train.micro_batch_tokens": 128,
    "train.clip": 0.1,
    "train.weight_decay": 0.1,
    "checkpoint.every": 2,
    "valid.depths": "[2]",
    "valid.samples": 6,
    "valid.probes": 0,
    "valid.answers": 0,
}
WORDS = ["red", "green", "blue", "one", "two", "three", "left", "right", "circle", "square", "is", "the"]


def as_overrides(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def write_conversations(folder, count=24, seed=0):
    """Half are text only; the others have one or two images. Answers run from 1 to 40 words."""
    random, rows = np.random.default_rng(seed), []
    for index in range(count):
        images = [f"{index}-{number}.png" for number in range([0, 1, 0, 2][index % 4])]
        for name in images:
            Image.fromarray(random.integers(256, size=(32, random.choice([32, 64]), 3), dtype=np.uint8)).save(
                folder / name
            )
        question, answer = (" ".join(random.choice(WORDS, size)) for size in (4, random.choice([1, 3, 40])))
        turns = [
            {"from": "human", "value": "<image>\n" * len(images) + question},
            {"from": "gpt", "value": answer},
        ]
        rows.append({"image": images, "conversations": turns})
    (folder / "conversations.json").write_text(json.dumps(rows))
    return folder / "conversations.json"


def random_weights(config, seed=0):
    """Unlike fresh weights, with cue mergers, biases and norms that all change the result."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, parameter in HiveModel.on_meta(config).named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1 or name.endswith("qk_norm"):
            weights[name] = 0.1 * noise + name.endswith(("weight", "qk_norm"))
        else:
            weights[name] = noise * 0.6 / parameter[0].numel() ** 0.5
    if config.backbone.family == "llama" and not config.backbone.tied:
        # Huginn scales its embedding itself. Without that, each block would drown all that came before it.
        weights["vocabulary.weight"] *= config.backbone.width**0.5
    return weights


@dataclass(frozen=True)
class World:
    folder: Path
    shape: dict = field(default_factory=dict)  # In place of those settings.

    @classmethod
    def create(cls, folder, shape=None):
        world = cls(folder, shape or {})
        config = load_config("tiny", 3, None, as_overrides(SETTINGS | world.shape))
        data = config.data
        preprocess([write_conversations(folder)], world.data, Encoding.of(config), workers=1)
        weights = random_weights(world.model)
        for name, tensor in weights.items():
            write_array(world.init, f"weights/{name}", tensor.numpy())
        world.corpus.tokenizer.save(world.init)
        record = CheckpointRecord(
            step=0, updates=0, model=world.model, max_tiles=data.max_tiles, max_tokens=data.max_tokens
        )
        write_index(
            world.init, record, {f"weights/{name}": tuple(tensor.shape) for name, tensor in weights.items()}
        )
        return world

    @property
    def data(self):
        return self.folder / "data"

    @property
    def init(self):
        return self.folder / "init"

    @property
    def corpus(self):
        return Corpus(str(self.data), self.config().data)

    @property
    def model(self):
        return self.model_for(self.config())

    def model_for(self, config):
        section = config.model
        return ModelConfig(
            backbone=section.backbone, vision=section.vision, image_token=self.corpus.tokenizer.special.image
        )

    def overrides(self, settings=None):
        paths = {"data.train": self.data, "data.valid": self.data, "model.init": self.init}
        return as_overrides(SETTINGS | self.shape | paths | (settings or {}))

    def config(self, stage=3, settings=None):
        return load_config("tiny", stage, None, self.overrides(settings))

    def command(self, run, stage=3, settings=None):
        return [
            "train",
            "--recipe",
            "tiny",
            "--stage",
            str(stage),
            *self.overrides(settings),
            f"run.dir={run}",
        ]

    def train(self, run, ranks=1, stage=3, settings=None):
        run_ranks(ranks, cli.main, self.command(run, stage, settings))
        return read_metrics(run)


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def read_arrays(folder, kind="weights"):
    return {
        name: array.read(WHOLE) for name, array in Checkpoint(find_checkpoint(folder)).arrays(kind).items()
    }
