"""Train one stage, or resume it. Start it with deepspeed, torchrun, srun or alone."""

import argparse
from functools import partial

from hive_mega.api.training import train
from hive_mega.commands.arguments import add_recipe_arguments, read_request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser, launched=True)
    parser.add_argument(
        "--dry-run", action="store_true", help="check everything, print the settings and stop"
    )


def run(arguments: argparse.Namespace) -> None:
    train(partial(read_request, arguments), arguments.dry_run, may_exit=True)
