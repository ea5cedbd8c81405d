"""The arguments that choose settings, shared by the commands that take a recipe."""

import argparse

from hive_mega.config import RECIPES, STAGES, Request
from hive_mega.paths import local_path


def add_recipe_arguments(parser: argparse.ArgumentParser, launched: bool = False) -> None:
    add = parser.add_argument
    if launched:
        add("--local_rank", help=argparse.SUPPRESS)  # The deepspeed launcher passes it.
    add("--recipe", required=True, metavar="NAME|FILE.yaml", help=f"{', '.join(RECIPES)}, or your own")
    add("--stage", type=int, choices=STAGES, required=True)
    add(
        "--config",
        type=local_path,
        action="append",
        default=[],
        metavar="FILE.yaml",
        help="settings that replace the recipe's; of several files, later ones win",
    )
    add("overrides", nargs="*", metavar="KEY=VALUE", help="settings that replace both")


def read_request(arguments: argparse.Namespace) -> Request:
    return Request.parse(arguments.recipe, arguments.stage, arguments.config, arguments.overrides)
