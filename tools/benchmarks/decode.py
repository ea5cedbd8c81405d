"""Plain decoding against the memory's bandwidth: at width 880 on a CPU, the paper's on a GPU."""

import argparse
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from benchmarks.workload import SIZES
from hive_mega.config import ModelConfig, Precision, load_config
from hive_mega.data.encoding.sample import Sample
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.engine import Engine
from hive_mega.generate.kv_cache import bytes_per_token
from hive_mega.generate.loading import choose_device, load_model
from hive_mega.model.fresh import fresh_weights
from hive_mega.model.hive import HiveModel

IMAGE_TOKEN = 0
WARM_UP_TOKENS = 4
ROUND_TOKENS = 6
SUSTAINED_SECONDS = 0.25
BLOCK_BYTES = 2**31  # Far more than any cache holds.


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", choices=SIZES, default="paper" if torch.cuda.is_available() else "sixth")
    parser.add_argument("--depth", type=int, default=32)
    usual = "bf16" if torch.cuda.is_available() else SIZES["sixth"]["precision"]
    parser.add_argument("--precision", choices=("fp32", "bf16", "fp8"), default=usual)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--prompt-tokens", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=15, help=f"of {ROUND_TOKENS} timed tokens each")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    engine = Engine(random_model(arguments.size, arguments.precision, arguments.compile))
    prompt, length = random_prompt(engine, arguments.prompt_tokens), arguments.rounds * ROUND_TOKENS
    decoding = Decoding(depth=arguments.depth, max_new_tokens=length + WARM_UP_TOKENS, wavefront=1)
    tokens, readers = engine.continue_all([prompt], decoding), memory_readers(engine.device)
    seconds_per_token(tokens, WARM_UP_TOKENS)
    # In turns, since a shared machine's bandwidth changes from one second to the next.
    rounds = [
        (seconds_per_token(tokens, ROUND_TOKENS), best_bandwidth(readers)) for _ in range(arguments.rounds)
    ]
    bandwidth = max(bandwidth for _, bandwidth in rounds)
    must_read = bytes_to_read(engine.model, arguments.depth, arguments.prompt_tokens + length // 2)
    shares = [must_read / seconds / bandwidth for seconds, _ in rounds]
    return {
        "device": device_name(),
        "width": engine.backbone.width,
        "tokens_per_s": 1 / median(seconds for seconds, _ in rounds),
        "gb_per_token": must_read / 1e9,
        "memory_gb_per_s": bandwidth / 1e9,
        "ceiling_share": median(shares),
        "ceiling_share_least": min(shares),
        "ceiling_share_most": max(shares),
    }


def best_bandwidth(readers: list[Timer]) -> float:
    return BLOCK_BYTES / min(each.blocked_autorange(min_run_time=SUSTAINED_SECONDS).mean for each in readers)


def seconds_per_token(tokens: Iterator[object], count: int) -> float:
    """Each token is brought to the host before it is yielded, so the device has finished."""
    start = time.perf_counter()
    for _ in range(count):
        next(tokens)
    return (time.perf_counter() - start) / count


def device_name() -> str:
    return (
        torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else f"cpu, {torch.get_num_threads()} threads"
    )


def random_prompt(engine: Engine, tokens: int, seed: int = 0) -> Sample:
    ids = np.random.default_rng(seed).integers(1, engine.backbone.vocab_rows, tokens, np.int32)
    return Sample(ids, np.zeros(tokens, bool), np.empty(0, np.uint8))


def random_model(size: str, precision: Precision, compiled: bool) -> HiveModel:
    settings = [f"{key}={value}" for key, value in (SIZES[size] | {"model.init": "null"}).items()]
    shape = load_config("paper", 3, None, settings).model
    config = ModelConfig(backbone=shape.backbone, vision=shape.vision, image_token=IMAGE_TOKEN)
    weights = fresh_weights(config, mean_depth=32, seed=0, device=choose_device())
    return load_model(config, weights, precision, compiled=compiled)


def bytes_to_read(model: HiveModel, depth: int, history: int) -> int:
    """The weights that one token passes, as often as it passes them, and the cache behind it."""
    once = (model.prelude, model.adapter_input, model.coda, model.scorer)
    passed = (*once, *[model.adapter_state, model.core] * depth)
    weights = sum(parameter.nbytes for part in passed for parameter in part.parameters())
    return weights + history * bytes_per_token(model.config.backbone, depth, model.vocabulary.weight.dtype)


def memory_readers(device: torch.device) -> list[Timer]:
    """Several ways to read one block. The fastest counts."""
    block = torch.ones(BLOCK_BYTES // 4, device=device)
    matrix = block.view(2**15, -1)

    def eight_streams(matrix: Tensor) -> Tensor:
        return torch.stack([part.sum(-1) for part in matrix.chunk(8)])

    fused = torch.compile(eight_streams, dynamic=False)
    readers = (
        block.sum,
        lambda: torch.dot(*block.chunk(2)),
        lambda: matrix @ matrix[0],
        lambda: fused(matrix),
    )
    return [Timer("read()", globals={"read": read}, num_threads=torch.get_num_threads()) for read in readers]
