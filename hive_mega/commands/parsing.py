"""A command line's slips that argparse would let pass."""

import argparse
import logging
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

from hive_mega.errors import UserError

log = logging.getLogger(__name__)


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        try:
            _refuse_empty_words(sys.argv[1:] if args is None else args)
            return super().parse_known_args(args, namespace)
        except UserError as error:
            sys.exit(f"error: {error}")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see {self.prog} --help\n")


def report_overridden(words: Sequence[str], arguments: argparse.Namespace) -> None:
    """The last one counts, since scripts put their defaults first."""
    values = defaultdict(list)
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        if name.startswith("--"):
            if not isinstance(getattr(arguments, name[2:].replace("-", "_"), None), list | bool):
                values[name].append(value if equals else following)
        elif equals and word in getattr(arguments, "overrides", ()):
            values[name].append(value)
    for name, given in values.items():
        if len(set(given)) > 1:
            log.warning("%s is given %d times; only the last counts: %s", name, len(given), given[-1])


def _refuse_empty_words(words: Sequence[str]) -> None:
    """Most of them would pass for an option that was left out, or for the working folder."""
    name = "an argument"
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            word = value if equals else word
        if not word.strip():
            raise UserError(f"{name} has an empty value; is a shell variable unset?")
