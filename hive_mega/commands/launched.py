"""What the commands that a launcher starts on several ranks have in common."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from hive_mega.cluster.launcher import Launch
from hive_mega.commands.recipe import add_recipe_arguments, read_request
from hive_mega.config import Request
from hive_mega.errors import file_errors_explained

if TYPE_CHECKING:
    from hive_mega.cluster.watchdog import Watchdog


def add_rank_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The deepspeed launcher passes it.


@contextmanager
def as_one_of_the_ranks(arguments: argparse.Namespace) -> Iterator[tuple[Request, "Watchdog"]]:
    """A typo is refused before the libraries load; but several ranks first meet, to refuse it once."""
    launch = Launch.from_environment()
    request = read_request(arguments) if launch.ranks == 1 else None
    from hive_mega.cluster.watchdog import Watchdog

    with Watchdog(launch) as watchdog, file_errors_explained():
        yield request or read_request(arguments), watchdog
