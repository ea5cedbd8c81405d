"""A looped SmolVLM at depth 1 beside its parent in transformers: training and decoding."""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from more_itertools import chunked

from benchmarks.baseline import Baseline
from benchmarks.decode import WARM_UP_TOKENS, device_name, seconds_per_token
from benchmarks.parent_baseline import greedy_tokens, open_parent
from benchmarks.ranks import Ranks
from benchmarks.train import Contender, take_baseline_turn, with_spread
from benchmarks.turns import our_turn
from benchmarks.workload import Workload, add_workload_arguments, create_workload
from hive_mega import Decoding, Generator
from hive_mega.data.encoding.sample import Sample
from hive_mega.errors import UserError
from hive_mega.generate import batching

log = logging.getLogger("hive_mega.benchmark")

ROUND_TOKENS = 12
PARTS = ("training", "decoding")
SETTINGS = [
    *("model.init=HuggingFaceTB/SmolVLM-256M-Instruct", "depth.fixed=1", "model.vision.taps=[]"),
    *("data.max_tiles=1", "data.max_tokens=1024", "train.global_batch=64"),
]
ON_CPU = ["precision=fp32", "train.global_batch=4", "data.workers=0"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser, sized=False)
    add, gpus = parser.add_argument, torch.cuda.device_count()
    parser.set_defaults(size="paper", steps=3 if gpus else 1)
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--rounds", type=int, default=3, help="in each, both sides take --steps steps")
    add("--rows", type=int, nargs="+", default=[16, 64] if gpus else [1, 2, 4], help="the baseline's sizes")
    add("--sequences", type=int, nargs="+", default=[1, 32], help="how many are decoded at once")
    add("--prompt-tokens", type=int, default=200)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if min(arguments.rounds, arguments.prompt_tokens, *arguments.rows, *arguments.sequences) < 1:
        raise UserError("--rounds, --prompt-tokens, --rows and --sequences must be at least 1")
    settings = SETTINGS + ([] if torch.cuda.is_available() else ON_CPU)
    arguments.overrides = [*settings, *arguments.overrides]
    steps, arguments.steps = arguments.steps, arguments.steps * arguments.rounds
    with tempfile.TemporaryDirectory() as folder:
        workload = create_workload(arguments, Path(folder))
        if workload.config().model.vision.family != "smolvlm" or workload.config().depth.fixed != 1:
            raise UserError("the baseline is a SmolVLM at depth 1; `benchmark.py train` takes other models")
        figures = {"device": device_name(), "precision": workload.config().precision}
        if "training" in arguments.parts:
            figures["training"] = _training(workload, steps, arguments)
        if "decoding" in arguments.parts:
            figures["decoding"] = _decoding(workload, arguments)
    return figures


def _training(workload: Workload, steps: int, arguments: argparse.Namespace) -> Any:
    if any(workload.config().train.global_batch % rows for rows in arguments.rows):
        raise UserError("the baseline needs train.global_batch to be a multiple of --rows")
    with closing(Ranks(1)) as first, closing(Ranks(1)) as second:
        ours, theirs = Contender(first), Contender(second)
        for round in range(arguments.rounds):
            ours.turns.append(
                ours.call(our_turn, workload, range(2 + round * steps, 2 + (round + 1) * steps))
            )
            take_baseline_turn(theirs, Baseline(0, transformers=True), workload, round, arguments)
            log.info("training: %.3g TFLOP/s against our %.3g", theirs.rate(round), ours.rate(round))
    ratios = [ours.rate(round) / theirs.rate(round) for round in range(arguments.rounds)]
    shares = [turn["tflops_per_rank"] / turn["matrix_tflops"] for turn in ours.turns]
    sides = {"hive_mega": ours.middle_turn(), "transformers": theirs.middle_turn()}
    return sides | with_spread("speedup", ratios) | {"ceiling_share": median(shares)}


def _decoding(workload: Workload, arguments: argparse.Namespace) -> Any:
    config = workload.config()
    name, rounds = str(config.model.init), 3 * arguments.rounds
    engine = Generator.from_pretrained(name, precision=config.precision, compiled=config.compile).engine
    parent = open_parent(name, engine.model.vocabulary.weight.dtype, engine.device)
    count, figures = WARM_UP_TOKENS + rounds * ROUND_TOKENS, {}
    for sequences in arguments.sequences:
        ids = np.random.default_rng(0).integers(100, 400, (sequences, arguments.prompt_tokens), np.int32)
        batching.CPU_PROMPT_TOKENS = max(batching.CPU_PROMPT_TOKENS, ids.size)
        prompts = [Sample(row, np.zeros(len(row), bool), np.empty(0, np.uint8)) for row in ids]
        grown = engine.continue_all(prompts, Decoding(depth=1, max_new_tokens=count))
        sides: list[Iterator[list[int]]] = [
            chunked((each.tokens[-1] for _, each in grown), sequences),
            greedy_tokens(parent, torch.from_numpy(ids).long(), count, config.compile),
        ]
        first_tokens = np.array([[next(side) for _ in range(WARM_UP_TOKENS)] for side in sides])
        seconds = [[seconds_per_token(side, ROUND_TOKENS) for side in sides] for _ in range(rounds)]
        our_rate, their_rate = sequences / np.median(seconds, axis=0)
        log.info("decoding %d: %.3g tokens/s against our %.3g", sequences, their_rate, our_rate)
        figures[f"{sequences}_at_once"] = {
            "tokens_per_s": float(our_rate),
            "transformers_tokens_per_s": float(their_rate),
            "share_of_equal_tokens": float(np.mean(first_tokens[0] == first_tokens[1])),
            **with_spread("speedup", [theirs / ours for ours, theirs in seconds]),
        }
    return figures
