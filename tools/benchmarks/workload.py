"""The model and the samples that the training benchmarks run."""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from hive_mega.checkpoint.pretrained import open_shape
from hive_mega.config import Config, Request
from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.encoding.tiling import choose_grid
from hive_mega.data.preprocess.passes import preprocess
from hive_mega.errors import UserError
from hive_mega.job.starting_weights import shape_settings
from hive_mega.model.retrofit import choose_blocks
from hive_mega.planning.order import Lengths

PHOTO_SIZES = ((640, 480), (480, 640), (640, 427), (640, 360), (427, 640), (512, 512))
WORDS = ("a", "the", "red", "chart", "shows", "two", "people", "near", "table", "with", "left", "of")
TEMPLATE_TOKENS = 20
MEDIAN_TEXT_SHARE = 1 / 5  # Of data.max_tokens. With its tiles, a paper-size sample has about 1000 tokens.

SIZES: dict[str, dict[str, Any]] = {
    "paper": {"train.global_batch": 16},
    # Llama 3.1 8B with a parent's usual loop, at `small`'s depths, under the paper's encoder.
    "llama8b": {
        "model.backbone.family": "llama",
        "model.backbone.width": 4096,
        "model.backbone.heads": 32,
        "model.backbone.key_heads": 8,
        "model.backbone.mlp_width": 14336,
        **{f"model.backbone.{key}": count for key, count in choose_blocks(32, {}).items()},
        "model.backbone.tied": False,
        "model.backbone.vocab_size": 128256,
        "depth.mean": 3,
        "depth.draw": "per_sample",
        "train.global_batch": 16,
    },
    # Widths, vocabulary and lengths shrink together, so each part keeps its share of the arithmetic.
    "sixth": {
        "model.backbone.width": 880,
        "model.backbone.heads": 11,
        "model.backbone.mlp_width": 2992,
        "model.backbone.vocab_size": 11008,
        "model.vision.width": 176,
        "model.vision.heads": 2,
        "model.vision.tile_size": 168,
        "data.max_tokens": 352,
        "data.workers": 0,
        "train.global_batch": 16,
        "train.micro_batch_tokens": 2048,
        # oneDNN takes bf16 on any AVX-512, but without these instructions it is slower than fp32.
        "precision": "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32",
    },
    # Only to rehearse the benchmark itself.
    "tiny": {
        "model.backbone.width": 64,
        "model.backbone.heads": 2,
        "model.backbone.mlp_width": 128,
        "model.backbone.vocab_size": 512,
        "model.vision.width": 16,
        "model.vision.heads": 1,
        "model.vision.blocks": 4,
        "model.vision.taps": "[1,2,3,4]",
        "model.vision.tile_size": 56,
        "data.max_tokens": 96,
        "data.workers": 0,
        "depth.mean": 4,
        "train.global_batch": 4,
        "train.micro_batch_tokens": 192,
        "compile": False,
    },
}


@dataclass(frozen=True)
class Workload:
    """The paper's recipe with random weights. One step warms up, and `steps` more are timed."""

    stage: int
    steps: int
    overrides: tuple[str, ...]

    @property
    def request(self) -> Request:
        return Request.parse("paper", self.stage, overrides=self.overrides)

    def config(self) -> Config:
        init = self.request.setting("model.init")
        return self.request.config(shape_settings(self.request, open_shape(init)) if init else {})

    def changed(self, *overrides: str) -> "Workload":
        return Workload(self.stage, self.steps, (*self.overrides, *overrides))


def add_workload_arguments(parser: argparse.ArgumentParser, sized: bool = True) -> None:
    add = parser.add_argument
    if sized:
        add("--size", choices=SIZES, default="paper" if torch.cuda.is_available() else "sixth")
    add("--stage", type=int, choices=(1, 2, 3), default=3)
    add("--steps", type=int, default=2, help="timed optimizer steps")
    add("--input", nargs="+", help="real conversations, instead of drawn ones")
    add("--tokens", type=int, help="draw samples of about this many tokens, instead of mixed lengths")
    add("--tokenizer", help="for --input (default: one trained on it)")
    add("overrides", nargs="*", metavar="KEY=VALUE")


def create_workload(arguments: argparse.Namespace, folder: Path, samples: int | None = None) -> Workload:
    """Without `samples`, it draws as many as its steps take."""
    if arguments.steps < 1:
        raise UserError("--steps must be at least 1")
    if arguments.input and arguments.tokens:
        raise UserError("--tokens is for drawn samples, and --input names real ones")
    settings = SIZES[arguments.size] | {
        "model.init": "null",
        "model.vision_init": "null",
        "checkpoint.every": 0,
        "train.steps": arguments.steps + 1,
        "data.train": folder / "data",
        "run.dir": folder / "run",
    }
    overrides = (*(f"{key}={value}" for key, value in settings.items()), *arguments.overrides)
    workload = Workload(arguments.stage, arguments.steps, overrides)
    config = workload.config()
    count = samples or config.train.global_batch * (arguments.steps + 1)
    inputs = arguments.input or [_write_conversations(folder, config, count, arguments.tokens)]
    preprocess(
        inputs, folder / "data", Encoding.of(config), tokenizer=arguments.tokenizer or config.model.init
    )
    return workload


def drawn_workload(
    size: str, stage: int, folder: Path, samples: int, *overrides: str, steps: int = 1
) -> Workload:
    options = {"size": size, "stage": stage, "steps": steps, "overrides": overrides}
    return create_workload(
        argparse.Namespace(**options, input=None, tokens=None, tokenizer=None), folder, samples
    )


def draw_samples(config: Config, count: int, tokens: int | None = None) -> list[tuple[tuple[int, int], int]]:
    """Each sample's photo size and word count. Text lengths are log-normal, as in instruction data."""
    random = np.random.default_rng(0)
    if tokens is None:
        words = random.lognormal(math.log(MEDIAN_TEXT_SHARE * config.data.max_tokens), 0.8, count)
        return [(PHOTO_SIZES[random.integers(len(PHOTO_SIZES))], 2 + int(each)) for each in words]
    room = {size: tokens - _tokens_without_words(config, size) for size in PHOTO_SIZES}
    sizes = [size for size, words in room.items() if words > 2]
    if not sizes or tokens > config.data.max_tokens:
        least = tokens - max(room.values()) + 3
        raise UserError(f"--tokens must be from {least} to data.max_tokens={config.data.max_tokens}")
    drawn = [sizes[index] for index in random.integers(len(sizes), size=count)]
    return [(size, max(2, round(room[size] * random.uniform(0.95, 1.05)))) for size in drawn]


def _tiles(config: Config, size: tuple[int, int]) -> int:
    return choose_grid(*size, config.data.max_tiles, config.model.vision.tile_size).tiles


def _tokens_without_words(config: Config, size: tuple[int, int]) -> int:
    return _tiles(config, size) * config.model.vision.tokens_per_tile + TEMPLATE_TOKENS


def draw_lengths(config: Config, count: int) -> Lengths:
    """The length index of such samples, for simulations."""
    vision, rows = config.model.vision, []
    for size, words in draw_samples(config, count):
        tiles = _tiles(config, size)
        tokens = min(_tokens_without_words(config, size) + words, config.data.max_tokens)
        rows.append((tokens, min(words * 3 // 4, tokens - tiles * vision.tokens_per_tile), tiles))
    return Lengths(*np.array(rows).T)


def _write_conversations(folder: Path, config: Config, count: int, tokens: int | None) -> Path:
    random, rows = np.random.default_rng(0), []
    for index, size in enumerate(PHOTO_SIZES):
        noise = Image.fromarray(random.integers(256, size=(48, 64, 3), dtype=np.uint8))
        noise.resize(size).save(folder / f"{index}.jpg")
    for size, words in draw_samples(config, count, tokens):
        # A question that filled the sample would leave no answer.
        asked = min(words // 4, config.data.max_tokens // 16)
        question, answer = (" ".join(random.choice(WORDS, length)) for length in (asked, words - asked))
        turns = [{"from": "human", "value": f"<image>\n{question}"}, {"from": "gpt", "value": answer}]
        rows.append({"image": f"{PHOTO_SIZES.index(size)}.jpg", "conversations": turns})
    (folder / "conversations.json").write_text(json.dumps(rows))
    return folder / "conversations.json"
