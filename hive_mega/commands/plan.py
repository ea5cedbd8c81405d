"""Predict a rerun's time, memory and disk on a cluster. For one --stage, rank its layouts."""

import argparse
import json
import logging
import shlex
import sys
from typing import TYPE_CHECKING, Any

from more_itertools import map_reduce
from tabulate import tabulate
from tqdm import tqdm

from hive_mega.commands.arguments import add_recipe_arguments
from hive_mega.config import REQUIRED, Request
from hive_mega.config.recipe import Recipe
from hive_mega.errors import UserError
from hive_mega.paths import local_path

if TYPE_CHECKING:
    from hive_mega.predict.stages import Cluster, StagePlan

log = logging.getLogger(__name__)

MAX_DEVICES = 2**16
PRECISIONS = ("bf16", "fp8")
LAYOUT_COLUMNS = ("layout", "memory", "busy", "tokens/s", "to finish", "")
BUDGET_COLUMNS = {
    "stage": ("stage", ""),
    "precision": ("precision", ""),
    "layout": ("layout", ""),
    "days": ("days", ",.2f"),
    "GPU-hours": ("gpu_hours", ",.0f"),
    "memory GB": ("memory_gb", ".0f"),
    "data GB": ("data_gb", ",.0f"),
    "checkpoints GB": ("checkpoints_gb", ",.0f"),
    "rate": ("rate", ""),
    "lengths": ("lengths", ""),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser, needs_stage=False)
    add = parser.add_argument
    add("--data", action="append", default=[], metavar="STAGE=DATA", help="a stage's data, if it exists")
    add("--nodes", type=int, default=1)
    add("--gpus-per-node", type=int, default=8)
    add("--memory-gb", type=float, help="of one GPU, in 10^9 bytes (default: 85, an H100's)")
    add("--node-gbps", type=float, help="Gb/s that a GPU gets to its node's others (default: 2880)")
    add("--network-gbps", type=float, help="Gb/s that a GPU gets to other nodes (default: 360)")
    rate = parser.add_mutually_exclusive_group().add_argument
    rate("--tflops", type=float, help="compute_tflops of benchmark.py train (default: estimates for an H100)")
    rate("--report", type=local_path, metavar="FILE", help="take the rates of a smoke test's report")
    add("--timeline", type=local_path, metavar="FILE.png", help="draw one step of --stage's best layout")
    add("--json", action="store_true", help="print JSON in place of the tables")


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    requests = _requests(arguments)
    from hive_mega.predict.stages import StagePlan, total_of

    cluster = _cluster(arguments)
    first = Request.parse(
        arguments.recipe, min(requests[0].recipe.stages), arguments.config, arguments.overrides
    )
    precisions = _precisions(arguments, requests[0], cluster)
    plans = [
        StagePlan(each.changed(precision), cluster, first, bool(arguments.stage))
        for precision in precisions
        for each in requests
    ]
    if cluster.report and all(plan.rate != "measured" for plan in plans):
        measured = ", ".join(f"stage {stage} in {precision}" for stage, precision in cluster.report.shares)
        raise UserError(
            f"{arguments.report} has only {measured}; add that precision=, or leave the report out"
        )
    rows = []
    for stages in map_reduce(plans, lambda plan: plan.config.precision, StagePlan.figures).values():
        rows += stages + ([total_of(stages)] if len(stages) > 1 else [])

    if arguments.json:
        print(json.dumps({"gpus": cluster.devices, "budget": rows}, indent=1))
    else:
        _print_budget(rows, cluster)
    if not any(row["fits"] for row in rows if row["stage"] == "all" or len(requests) == 1):
        raise UserError("no layout fits; it takes more GPUs, or train.lora_rank")
    if arguments.stage and not arguments.json:
        _print_layouts(arguments, plans[0])
    if arguments.timeline:
        _draw(arguments, plans[0])


def _check(arguments: argparse.Namespace) -> None:
    for name in ("nodes", "gpus_per_node", "memory_gb", "node_gbps", "network_gbps", "tflops"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < 1e6:
            raise UserError(f"--{name.replace('_', '-')} must be positive and below a million")
    if (devices := arguments.nodes * arguments.gpus_per_node) > MAX_DEVICES:
        raise UserError(f"--nodes and --gpus-per-node make {devices:,} GPUs; the limit is {MAX_DEVICES:,}")
    if (picture := arguments.timeline) and (picture.suffix != ".png" or not picture.parent.is_dir()):
        raise UserError(f"--timeline {picture} must be a .png in a folder that exists")
    if picture and not arguments.stage:
        raise UserError("--timeline needs a --stage")


def _requests(arguments: argparse.Namespace) -> list[Request]:
    stages = [arguments.stage] if arguments.stage else sorted(Recipe.read(arguments.recipe).stages)
    data: dict[str, list[str]] = {str(stage): [] for stage in stages}
    for word in arguments.data:
        stage, _, source = word.partition("=")
        if data.get(stage) != []:
            raise UserError(f"--data {word} must be STAGE=DATA, once for a stage of {', '.join(data)}")
        data[stage] = [f"data.train={source}"]
    requests = [
        Request.parse(arguments.recipe, stage, arguments.config, [*arguments.overrides, *data[str(stage)]])
        for stage in stages
    ]
    if len(stages) > 1 and any(word.startswith("data.train=") for word in arguments.overrides):
        raise UserError("data.train is one stage's; add its --stage, or write --data STAGE=DATA")
    stated = [key for key in requests[0].given if key.startswith("plan.")]
    if stated and all(each.setting("data.train") for each in requests):
        log.warning("no effect, since the data is given: %s", ", ".join(stated))
    if "data.max_tiles" in requests[0].given:
        log.warning("no effect, since the data or plan.tiles decides: data.max_tiles")
    chosen = [key for key in ("parallel.tensor", "parallel.pipeline") if key in requests[0].given]
    if chosen and not arguments.timeline:
        log.warning("no effect, since the plan chooses the layout: %s", ", ".join(chosen))
    return requests


def _precisions(arguments: argparse.Namespace, request: Request, cluster: "Cluster") -> list[dict[str, str]]:
    """One stage, one rate or a precision of the user's leave only that one."""
    if arguments.stage or arguments.tflops or "precision" in request.given:
        return [{}]
    measured = [precision for _, precision in cluster.report.shares] if cluster.report else []
    return [
        {"precision": each} for each in dict.fromkeys([request.outline().precision, *PRECISIONS, *measured])
    ]


def _cluster(arguments: argparse.Namespace) -> "Cluster":
    from hive_mega.predict.smoke_report import SmokeReport
    from hive_mega.predict.stages import Cluster

    given = {
        "memory_bytes": arguments.memory_gb and arguments.memory_gb * 1e9,
        "devices_per_node": arguments.gpus_per_node,
        "node_bytes_per_s": arguments.node_gbps and arguments.node_gbps * 1e9 / 8,
        "network_bytes_per_s": arguments.network_gbps and arguments.network_gbps * 1e9 / 8,
    }
    traits, report = {key: each for key, each in given.items() if each}, arguments.report
    return Cluster(
        arguments.nodes * arguments.gpus_per_node,
        traits,
        arguments.tflops,
        report and SmokeReport.read(report),
    )


def _print_budget(rows: list[dict[str, Any]], cluster: "Cluster") -> None:
    print(f"Predictions, not measurements, for {cluster.devices} GPUs\n")
    cells = [
        [format(row[key], style) if key in row else "" for key, style in BUDGET_COLUMNS.values()]
        + [_remark(row)]
        for row in rows
    ]
    print(_table(cells, [*BUDGET_COLUMNS, ""]), end="\n\n")
    device = cluster.report and cluster.report.device
    legend = {
        "estimated": "an H100's rate by a rule, which no GPU has measured",
        "measured": f"the smoke test's, on one {device}; the links' are still estimates",
        "given": f"{cluster.tflops or 0:,.0f} TFLOP/s a GPU",
        "stated": "the samples and lengths of the plan.* settings, in place of data",
    }
    for word, meaning in legend.items():
        if any(word in (row.get("rate"), row.get("lengths")) for row in rows):
            print(f"{word}: {meaning}")


def _remark(row: dict[str, Any]) -> str:
    savings = {key: value for key, value in row.get("settings", {}).items() if key.startswith("train.")}
    return " ".join(_words(savings)) if row["fits"] else "does not fit"


def _print_layouts(arguments: argparse.Namespace, plan: "StagePlan") -> None:
    rows = [
        [
            str(each.prediction.layout),
            f"{each.prediction.memory_bytes / 1e9:.1f} GB",
            f"{each.prediction.busy_share:.0%}",
            f"{each.tokens_per_s:,.0f}",
            tqdm.format_interval(each.seconds_to_finish),
            "" if each.fits else "does not fit",
        ]
        for each in plan.ranked
    ]
    if plan.best.savings:
        print(f"\nWithout {' '.join(_words(plan.best.savings))}:", end="")
    print(f"\n{_table(rows, LAYOUT_COLUMNS)}\n\n{_launch_command(arguments, plan)}")


def _table(rows: list[list[str]], columns: Any) -> str:
    return tabulate(rows, columns, "plain", disable_numparse=True, stralign="right", colalign=["left"])


def _words(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={'true' if value is True else value}" for key, value in settings.items()]


def _draw(arguments: argparse.Namespace, plan: "StagePlan") -> None:
    from hive_mega.predict.timeline import draw_timeline

    named, drawn = (
        (plan.config.parallel.tensor, plan.config.parallel.pipeline),
        plan.best.candidate.prediction,
    )
    for prediction in (each.prediction for each in plan.ranked):
        if (prediction.layout.tensor, prediction.layout.stages) == named != (1, 1):
            drawn = prediction
    draw_timeline(
        drawn.timetable, f"One pipeline of {drawn.layout}, one step (predicted)", arguments.timeline
    )


def _launch_command(arguments: argparse.Namespace, plan: "StagePlan") -> str:
    nodes, gpus, config = arguments.nodes, arguments.gpus_per_node, plan.config
    launcher = (
        ["deepspeed", "--num_accelerators", str(gpus)]
        if nodes == 1
        else ["srun", f"--nodes={nodes}", f"--ntasks-per-node={gpus}", f"--gpus-per-node={gpus}", "python"]
    )
    added = plan.best.settings | {
        "data.train": config.data.train or "DATA",
        "run.dir": config.run.dir or "RUN",
    }
    added |= {"model.init": "PREVIOUS_RUN"} if config.model.init == REQUIRED else {}
    settings = [word for word in arguments.overrides if word.partition("=")[0] not in added]
    settings = [word for word in settings if not word.startswith("plan.")]
    files = [word for file in arguments.config for word in ("--config", str(file))]
    program = [f"pretrain/run_stage{arguments.stage}.py"]
    if config.model.rule:  # Only the user's own program knows it.
        program = [*["--no_local_rank"] * (nodes == 1), sys.argv[0], "train", f"--stage={arguments.stage}"]
    script = [*program, "--recipe", arguments.recipe, *files]
    return shlex.join([*launcher, *script, *settings, *_words(added)])
