"""Show each run's state, step, loss, speed and time left."""

import argparse
import json
from typing import Any

from tabulate import tabulate
from tqdm import tqdm

from hive_mega.errors import UserError
from hive_mega.job.status import is_run, read_status
from hive_mega.paths import local_path

COLUMNS = ("run", "state", "step", "loss", "tokens/s", "time left")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=local_path, metavar="RUN", help="a run, or a folder of runs")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(arguments: argparse.Namespace) -> None:
    statuses: list[dict[str, Any]] = []
    for folder in arguments.runs:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder")
        inner = [] if is_run(folder) else sorted(filter(is_run, [*folder.glob("*"), *folder.glob("runs/*")]))
        statuses += map(read_status, inner or [folder])
    if arguments.json:
        return print(json.dumps({"runs": statuses}, indent=1))
    rows = [
        (
            each["run"],
            each["state"],
            "/".join(f"{count:,}" for count in (each["step"] or 0, each["steps"]) if count is not None),
            None if each["loss"] is None else f"{each['loss']:.4f}",
            each["tokens_per_s"] and f"{each['tokens_per_s']:,.0f}",
            each["seconds_left"] and tqdm.format_interval(each["seconds_left"]),
        )
        for each in statuses
    ]
    return print(tabulate(rows, COLUMNS, "plain", disable_numparse=True, missingval="-"))
