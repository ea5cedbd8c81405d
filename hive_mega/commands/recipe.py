"""The arguments that choose settings, shared by the commands that take a recipe."""

import argparse

from hive_mega.config import RECIPES, STAGES, Request
from hive_mega.paths import local_path


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--recipe", choices=RECIPES, required=True)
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
