"""How each cost grows with its input. A `growth` near `--factor` is linear, near its square quadratic."""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.workload import draw_lengths
from hive_mega import Decoding, Generator, HiveModel
from hive_mega.config import ModelConfig, load_config
from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.data.preprocess.passes import preprocess
from hive_mega.demo.conversations import write_scenes
from hive_mega.demo.scenes import question
from hive_mega.eval.questions import read_questions
from hive_mega.eval.quiz import Quiz
from hive_mega.generate.engine import Engine
from hive_mega.job.planner import planner_for
from hive_mega.model.fresh import fresh_weights
from hive_mega.planning.depths import draw_depths
from hive_mega.planning.hardware import H100
from hive_mega.planning.layout import Layout
from hive_mega.planning.order import SampleOrder

Work = Callable[[], object]
SCENES = 100
TINY = load_config("tiny", 3, None, ["model.backbone.vocab_size=512", "model.backbone.context=65536"])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--factor", type=int, choices=range(2, 101), default=10, metavar="N")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        scenes = Path(name, "scenes.json")
        write_scenes(scenes, SCENES, question)
        generator = _generator()
        cases: dict[str, Callable[[int], Work]] = {
            "planning.batch_and_ranks": lambda n: _planning(1024 * n, Layout(256 * n)),
            "planning.batch_on_one_rank": lambda n: _planning(256 * n, Layout()),
            "planning.batch_on_a_ring": lambda n: _planning(64 * n, Layout(stages=4)),
            "planning.depth": lambda n: _planning(256, Layout(8), f"depth.fixed={32 * n}"),
            "ordering.shards": lambda n: partial(_order_an_epoch, 2000 * n),
            "preprocessing.rows": lambda n: _preprocessing(scenes, files=1, copies=20 * n),
            "preprocessing.files_and_shards": lambda n: _preprocessing(scenes, 10 * n, 1, shard_mib=0.01),
            "generation.answer_length": lambda n: partial(_stream, generator, 4, 256 * n),
            "generation.depth": lambda n: partial(_stream, generator, 32 * n, 16),
            "evaluation.questions": lambda n: _evaluation(generator, scenes, 3 * n),
        }
        return {name: _growth(case, arguments.factor) for name, case in cases.items()}


def _growth(case: Callable[[int], Work], factor: int) -> dict[str, float]:
    def seconds(work: Work) -> float:
        gc.collect()
        gc.freeze()  # Or one walk over all of torch's objects would outlast the work.
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    usual = min(seconds(case(1)) for _ in range(3))
    return {"seconds": usual, "growth": seconds(case(factor)) / usual}


def _planning(batch: int, layout: Layout, *overrides: str) -> Work:
    # A shared draw would make the two sizes differ in depth too.
    config = load_config(
        "paper", 3, None, [f"train.global_batch={batch}", "depth.draw=per_sample", *overrides]
    )
    planner, lengths = planner_for(config, layout, H100), draw_lengths(config, batch)
    return lambda: planner.plan_replica(
        planner.plan_step(np.arange(batch), lengths, draw_depths(config, 1)), 0
    )


def _order_an_epoch(shards: int, samples_in_shard: int = 256, batch: int = 256) -> None:
    order = SampleOrder([[samples_in_shard] * shards], seed=0, window=4096)
    for step in range(1, shards * samples_in_shard // batch + 1):
        order.batch(step, batch)


def _preprocessing(scenes: Path, files: int, copies: int, **options: Any) -> Work:
    folder, rows = Path(tempfile.mkdtemp(dir=scenes.parent)), json.loads(scenes.read_bytes())
    for number in range(files):
        (folder / f"{number}.json").write_text(json.dumps(rows * copies))
    return partial(preprocess, [folder], folder / "data", Encoding.of(TINY), images=scenes.parent, **options)


def _generator() -> Generator:
    """With fresh weights, and no token that ends an answer."""
    tokenizer = Tokenizer.train(["How many red circles are there?"])
    tokenizer.stop_ids = ()
    shape = TINY.model
    config = ModelConfig(backbone=shape.backbone, vision=shape.vision, image_token=tokenizer.special.image)
    model = HiveModel.from_weights(config, fresh_weights(config, 4, 0, torch.device("cpu")))
    return Generator(Engine(model.requires_grad_(False)), tokenizer, TINY.data.max_tiles)


def _stream(generator: Generator, depth: int, tokens: int) -> str:
    return "".join(generator.stream("a", depth=depth, max_new_tokens=tokens, temperature=1, stop=["never"]))


def _evaluation(generator: Generator, scenes: Path, copies: int) -> Work:
    exam = Quiz("scenes", read_questions([scenes])[0] * copies, blind_seed=0)
    return lambda: list(exam.evaluate(generator, [Decoding(depth=4)]))
