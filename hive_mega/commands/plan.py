"""Predict each layout's memory and speed on a cluster, and print the command for the best."""

import argparse
import shlex
import sys
from dataclasses import replace
from typing import Any

from tabulate import tabulate
from tqdm import tqdm

from hive_mega.commands.arguments import add_recipe_arguments, read_request
from hive_mega.config import REQUIRED, Config, Request
from hive_mega.config.model import HUGINN
from hive_mega.errors import UserError
from hive_mega.paths import local_path
from hive_mega.planning.layout import Layout

MAX_DEVICES = 2**16
COLUMNS = ("layout", "memory", "busy", "tokens/s", "to finish", "")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    add = parser.add_argument
    add("--nodes", type=int, default=1)
    add("--gpus-per-node", type=int, default=8)
    add("--memory-gb", type=float, help="of one GPU, in 10^9 bytes (default: 85, an H100's)")
    add("--node-gbps", type=float, help="Gb/s that a GPU gets to its node's others (default: 2880)")
    add("--network-gbps", type=float, help="Gb/s that a GPU gets to other nodes (default: 360)")
    add("--tflops", type=float, help="compute_tflops of benchmark.py train (default: estimates for an H100)")
    add("--timeline", type=local_path, metavar="FILE.png", help="draw one step of the best layout")


def run(arguments: argparse.Namespace) -> None:
    request = read_request(arguments)
    config = request.outline()
    for name in ("nodes", "gpus_per_node", "memory_gb", "node_gbps", "network_gbps", "tflops"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < 1e6:
            raise UserError(f"--{name.replace('_', '-')} must be positive and below a million")
    if (devices := arguments.nodes * arguments.gpus_per_node) > MAX_DEVICES:
        raise UserError(f"--nodes and --gpus-per-node make {devices:,} GPUs; the limit is {MAX_DEVICES:,}")
    if config.data.train is None:
        raise UserError("data.train=DATA is needed: its lengths decide the plan")
    if (picture := arguments.timeline) and (picture.suffix != ".png" or not picture.parent.is_dir()):
        raise UserError(f"--timeline {picture} must be a .png in a folder that exists")
    from hive_mega.data.corpus import Corpus
    from hive_mega.job.preparation import vocabulary_rows
    from hive_mega.planning.hardware import typical_hardware
    from hive_mega.predict.ranking import rank_layouts
    from hive_mega.predict.timeline import draw_timeline

    corpus = Corpus(config.data.train, config.data)
    config = request.config({"model.backbone.vocab_size": vocabulary_rows(config, corpus)} | _shape(request))
    given = {
        "memory_bytes": arguments.memory_gb and arguments.memory_gb * 1e9,
        "devices_per_node": arguments.gpus_per_node,
        "node_bytes_per_s": arguments.node_gbps and arguments.node_gbps * 1e9 / 8,
        "network_bytes_per_s": arguments.network_gbps and arguments.network_gbps * 1e9 / 8,
    }
    hardware = replace(typical_hardware("cuda", config), **{key: each for key, each in given.items() if each})
    hardware = hardware.sustaining(arguments.tflops * 1e12) if arguments.tflops else hardware
    candidates = rank_layouts(config, corpus, devices, hardware)

    rates = f"at {arguments.tflops:,.0f} TFLOP/s each" if arguments.tflops else "at an H100's estimated rates"
    print(f"Predictions, not measurements: {devices} GPUs {rates}\n")
    rows = [
        (
            str(each.prediction.layout),
            f"{each.prediction.memory_bytes / 1e9:.1f} GB",
            f"{each.prediction.busy_share:.0%}",
            f"{each.tokens_per_s:,.0f}",
            tqdm.format_interval(each.seconds_to_finish),
            "" if each.fits else "does not fit",
        )
        for each in candidates
    ]
    print(tabulate(rows, COLUMNS, "plain", disable_numparse=True, stralign="right", colalign=["left"]))
    if not candidates[0].fits:
        raise UserError("no layout fits; try train.recompute=selective, train.offload=true or more GPUs")
    best = candidates[0].prediction
    print(f"\n{_launch_command(arguments, config, best.layout)}")
    if picture:
        named, drawn = (config.parallel.tensor, config.parallel.pipeline), best
        for prediction in (each.prediction for each in candidates):
            if (prediction.layout.tensor, prediction.layout.stages) == named != (1, 1):
                drawn = prediction
        draw_timeline(drawn.timetable, f"One pipeline of {drawn.layout}, one step (predicted)", picture)


def _shape(request: Request) -> dict[str, Any]:
    """Of the weights to start from. A plan downloads at most their settings."""
    from hive_mega.checkpoint.pretrained import open_shape
    from hive_mega.checkpoint.pretrained_encoder import encoder_settings, suiting_settings
    from hive_mega.job.starting_weights import refuse_second_encoder, shape_settings

    source = request.setting("model.init")
    shape = {}
    if source not in (None, REQUIRED, HUGINN):
        refuse_second_encoder(request, init := open_shape(source))
        shape = shape_settings(request, init)
    encoder = request.setting("model.vision_init")
    # A shipped recipe fits its own.
    if encoder and "model.vision_init" in {*request.given, *request.own_recipe}:
        lent = encoder_settings(encoder, with_weights=False)
        shape = suiting_settings(request, lent) | lent | shape
    return shape


def _launch_command(arguments: argparse.Namespace, config: Config, layout: Layout) -> str:
    nodes, gpus = arguments.nodes, arguments.gpus_per_node
    launcher = (
        ["deepspeed", "--num_accelerators", str(gpus)]
        if nodes == 1
        else ["srun", f"--nodes={nodes}", f"--ntasks-per-node={gpus}", f"--gpus-per-node={gpus}", "python"]
    )
    added = {
        "parallel.tensor": layout.tensor,
        "parallel.pipeline": layout.stages,
        "run.dir": config.run.dir or "RUN",
    }
    added |= {"model.init": "PREVIOUS_RUN"} if config.model.init == REQUIRED else {}
    settings = [word for word in arguments.overrides if word.partition("=")[0] not in added]
    files = [word for file in arguments.config for word in ("--config", str(file))]
    program = [f"pretrain/run_stage{arguments.stage}.py"]
    if config.model.rule:  # Only the user's own program knows it.
        program = [*["--no_local_rank"] * (nodes == 1), sys.argv[0], "train", f"--stage={arguments.stage}"]
    script = [*program, "--recipe", arguments.recipe, *files]
    return shlex.join([*launcher, *script, *settings, *(f"{key}={value}" for key, value in added.items())])
