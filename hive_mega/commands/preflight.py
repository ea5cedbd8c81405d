"""Check the nodes, the network, the storage and the weights. Start it as you would start the training."""

import argparse

from hive_mega.cluster.launcher import Launch
from hive_mega.commands.arguments import add_recipe_arguments, read_request
from hive_mega.errors import file_errors_explained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser, launched=True)


def run(arguments: argparse.Namespace) -> None:
    launch = Launch.from_environment()
    request = read_request(arguments) if launch.ranks == 1 else None  # Several first meet, to refuse once.
    from hive_mega.cluster.watchdog import Watchdog

    with Watchdog(launch) as watchdog, file_errors_explained():
        from hive_mega.preflight.checks import preflight

        preflight(request or read_request(arguments), watchdog)
