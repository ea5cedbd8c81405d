"""Measure accuracy or perplexity at each depth: on your own data, or on the paper's benchmarks."""

import argparse

from hive_mega.api.evaluation import run_evaluation
from hive_mega.commands.arguments import (
    MODEL_HELP,
    add_early_exit,
    add_model_options,
    add_question_options,
    options_for,
)
from hive_mega.config.options import ExamOptions
from hive_mega.paths import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--depths", nargs="+", action="extend", type=int, metavar="N", help="to sweep (default: as trained)")
    add_early_exit(parser)
    add("--json", type=local_path, metavar="FILE", help="write the figures and the answers here")
    add("--page", type=local_path, metavar="FILE.html", help="show the answers beside their images here")
    add_question_options(parser)
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    sweep = {"depths": arguments.depths, "early_exit": arguments.early_exit}
    files = {"json": arguments.json, "page": arguments.page}
    run_evaluation(arguments.model, **files, **sweep, **options_for(ExamOptions, arguments))
