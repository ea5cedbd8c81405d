"""Questions per second in batches, beside answering one at a time; and early exit's time per iteration."""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.decode import IMAGE_TOKEN, add_model_arguments, device_name, random_model
from hive_mega.data.encoding.sample import Sample
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.engine import Engine
from hive_mega.model.settling import norm_diff

TILES = 3  # The last stage's two, and the thumbnail.
HEADER_TOKENS = 6
QUESTION_SHARE = (0.03, 0.12)  # Of the image's tokens: 23 to 92 at the paper's size.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--questions", type=int, default=64 if torch.cuda.is_available() else 8)
    add("--answer-tokens", type=int, default=3, help="with the token that ends the answer")
    add("--per-image", type=int, default=4, help="questions about one image, in the run that shares them")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    model = random_model(arguments.size, arguments.precision, arguments.compile)
    engine, fixed = Engine(model), Decoding(depth=arguments.depth, max_new_tokens=arguments.answer_tokens)
    prompts = draw_prompts(engine, arguments.questions, per_image=1)
    adaptive = fixed.changed(exit_threshold=halfway_threshold(engine, prompts[0], fixed))
    runs = {
        "one_at_a_time": measure(Engine(model, batch_size=1), prompts, fixed),
        "batched": measure(engine, prompts, fixed),
        "shared_images": measure(engine, draw_prompts(engine, len(prompts), arguments.per_image), fixed),
    }
    early = measure(engine, prompts, adaptive)
    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9):
        runs["fp8"] = measure(Engine(random_model(arguments.size, "fp8", arguments.compile)), prompts, fixed)
    rates = {name: figures["questions_per_s"] for name, figures in runs.items()}
    baseline = rates.pop("one_at_a_time")
    return {
        "device": device_name(),
        "width": engine.backbone.width,
        **runs,
        "speedup": rates["batched"] / baseline,
        **{f"speedup_{name}": rate / baseline for name, rate in rates.items() if name != "batched"},
        # The threshold is made up, so how many iterations run says nothing. What they cost does.
        "early_exit": {
            "share_of_iterations": early["iterations"] / runs["batched"]["iterations"],
            "share_of_time": rates["batched"] / early["questions_per_s"],
        },
    }


def measure(engine: Engine, prompts: Sequence[Sample], decoding: Decoding) -> dict[str, float]:
    seconds = float("inf")
    for _ in range(2):  # The first may have to compile.
        start = time.perf_counter()
        answers = dict(engine.continue_all(prompts, decoding))
        seconds = min(seconds, time.perf_counter() - start)
    # The first depth is that of the whole prompt.
    iterations = sum(
        len(prompts[index].input_ids) * answer.depths[0] + sum(answer.depths[1:])
        for index, answer in answers.items()
    )
    return {"questions_per_s": len(prompts) / seconds, "iterations": iterations}


def halfway_threshold(engine: Engine, prompt: Sample, decoding: Decoding) -> float:
    """Random weights settle at their own pace. This lets a prompt leave about halfway."""
    states = engine.trajectory(
        prompt, decoding.changed(depth=max(2, decoding.depth_for(engine.model.config) // 2))
    )
    return norm_diff(states[-1], states[-2]).mean().item()


def draw_prompts(engine: Engine, count: int, per_image: int) -> list[Sample]:
    random, vision = np.random.default_rng(0), engine.model.config.vision
    assert vision is not None
    image_tokens, prompts = TILES * vision.tokens_per_tile, []
    for index in range(count):
        if index % per_image == 0:
            tiles = random.integers(256, size=(TILES, 3, vision.tile_size, vision.tile_size), dtype=np.uint8)
        length = 1 + int(image_tokens * random.uniform(*QUESTION_SHARE))
        question = random.integers(1, engine.backbone.vocab_rows, length)
        ids = np.concatenate([np.arange(HEADER_TOKENS) + 1, [IMAGE_TOKEN] * image_tokens, question])
        prompts.append(Sample(ids.astype(np.int32), np.zeros(len(ids), bool), tiles))
    return prompts
