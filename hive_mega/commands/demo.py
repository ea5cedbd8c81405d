"""Draw scenes, train the three stages on them and answer held-out questions, in a few minutes on a CPU."""

import argparse
from pathlib import Path

from hive_mega.errors import UserError
from hive_mega.paths import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=local_path, default=Path("hive-demo"), help="(default: %(default)s)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the scenes and the steps")


def run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.scale <= 100:
        raise UserError("--scale must be above 0 and at most 100")
    from hive_mega.demo.tour import run_tour

    run_tour(arguments.output, arguments.scale)
