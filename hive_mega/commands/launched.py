"""What the commands that a launcher starts on several ranks have in common."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from hive_mega.commands.recipe import add_recipe_arguments, resolve_config
from hive_mega.parallel.launcher import Launch

if TYPE_CHECKING:
    from hive_mega.train.watchdog import Watchdog


def add_rank_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The deepspeed launcher passes it.


@contextmanager
def as_one_of_the_ranks(arguments: argparse.Namespace) -> Iterator["Watchdog"]:
    """A typo is refused before the libraries load; but several ranks first meet, to refuse it once."""
    launch = Launch.from_environment()
    if launch.ranks == 1:
        resolve_config(arguments)
    from hive_mega.train.watchdog import Watchdog

    with Watchdog(launch) as watchdog:
        resolve_config(arguments)
        yield watchdog
