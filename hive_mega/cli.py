"""The `hive-mega` command. Each subcommand imports its work only when it runs, so --help is instant."""

import argparse
import faulthandler
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from hive_mega.cluster.launcher import Launch, prefer_expandable_segments
from hive_mega.cluster.signals import Stopped
from hive_mega.commands.parsing import Parser, report_overridden
from hive_mega.console import configure_console, outliving_readers, reported_once
from hive_mega.errors import UserError, file_errors_explained

NAMES = (
    "demo",
    "preprocess",
    "fetch",
    "preflight",
    "plan",
    "train",
    "status",
    "generate",
    "eval",
    "compare",
    "analyze",
    "export",
)
COMMANDS = {name: import_module(f"hive_mega.commands.{name}") for name in NAMES}


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="hive-mega", description="Train and use HIVE.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments, unparsed = parser.parse_known_args(argv)
    # argparse takes only the first run of KEY=VALUE words, and users put options between them.
    if unparsed and ("overrides" not in arguments or any(word.startswith("-") for word in unparsed)):
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    if "overrides" in arguments:
        arguments.overrides = [*arguments.overrides, *getattr(arguments, "swallowed", ()), *unparsed]
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    words, speaks = sys.argv[1:] if argv is None else argv, Launch.from_environment().rank == 0
    with reported_once(speaks):
        arguments = parse_arguments(words)
    configure_console(speaks)
    prefer_expandable_segments()
    faulthandler.enable(2)
    try:
        with outliving_readers(), file_errors_explained():
            report_overridden(words, arguments)
            COMMANDS[arguments.command].run(arguments)
    except UserError as error:
        sys.exit(f"error: {error}")
    except Stopped:
        pass
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
