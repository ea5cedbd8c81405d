"""Measure one part of hive-mega beside its baseline: python tools/benchmark.py NAME [--json FILE]"""

import json
import sys
from importlib import import_module

from tabulate import tabulate

from hive_mega.cluster.launcher import prefer_expandable_segments
from hive_mega.commands.parsing import Parser
from hive_mega.config import flatten
from hive_mega.console import configure_console
from hive_mega.errors import UserError
from hive_mega.paths import local_path

NAMES = (
    "train",
    "learn",
    "parent",
    "estimate",
    "calibrate",
    "fp8",
    "pipeline",
    "checkpoint",
    "preprocess",
    "loader",
    "decode",
    "drafts",
    "eval",
    "scaling",
)

# Here, so that spawned ranks have them before they import the libraries.
configure_console()
prefer_expandable_segments()


def main() -> None:
    chooser = Parser(description=__doc__)
    chooser.add_argument("name", choices=NAMES)
    name = chooser.parse_args(sys.argv[1:2]).name
    benchmark = import_module(f"benchmarks.{name}")
    parser = Parser(prog=f"benchmark.py {name}", description=benchmark.__doc__)
    parser.add_argument("--json", type=local_path, metavar="FILE", help="write the figures here too")
    benchmark.add_arguments(parser)
    arguments = parser.parse_args(sys.argv[2:])
    try:
        figures = benchmark.run(arguments)
    except UserError as error:
        sys.exit(f"error: {error}")
    rows = [
        (key, f"{value:,.3f}" if isinstance(value, float) else str(value))
        for key, value in flatten(figures).items()
    ]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
