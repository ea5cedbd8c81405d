"""Measure accuracy or perplexity at each depth: on your own data, or on the paper's benchmarks."""

import argparse
import os
from pathlib import Path

from hive_mega.commands.inference import MODEL_HELP, add_early_exit, add_model_options, open_generator
from hive_mega.commands.measuring import add_question_options, join_launch, measure, open_exams, write_json
from hive_mega.errors import UserError
from hive_mega.generate.decoding import Decoding
from hive_mega.paths import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--depths", nargs="+", action="extend", type=int, metavar="N", help="to sweep (default: as trained)")
    add_early_exit(parser)
    add("--json", type=local_path, metavar="FILE", help="write the figures and the answers here")
    add_question_options(parser)
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    decoding = Decoding.checked(exit_threshold=arguments.early_exit, seed=arguments.seed)
    sweep = [decoding.changed(depth=depth) for depth in dict.fromkeys(arguments.depths or ())]
    if arguments.json:
        _check_report(arguments.json)
    is_main = join_launch()
    exams, results = open_exams(arguments), []
    generator = open_generator(arguments.model, arguments)
    as_trained = decoding.changed(depth=generator.engine.model.config.depth)
    for result in measure(exams, generator, sweep or [as_trained]):
        results.append(result)
        if arguments.json and is_main:  # After each, so that a task that fails loses no earlier one.
            write_json(arguments.json, {"results": results})


def _check_report(path: Path) -> None:
    if (path.exists() and not path.is_file()) or not (
        path.parent.is_dir() and os.access(path.parent, os.W_OK)
    ):
        raise UserError(f"cannot write {path}: it must be a file in a folder that exists and is writable")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not b"".join(file.read(64).split()).startswith(b'{"results":'):
                raise UserError(f"{path} exists and is not an earlier report; choose another --json")
