"""Check the nodes, the network, the storage and the weights. Start it as you would start the training."""

import argparse

from hive_mega.commands.launched import add_rank_arguments, as_one_of_the_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rank_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    with as_one_of_the_ranks(arguments) as (request, watchdog):
        from hive_mega.preflight.checks import preflight

        preflight(request, watchdog)
