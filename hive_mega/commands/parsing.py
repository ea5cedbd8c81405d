"""What argparse lacks: flags from declared options, and a check of the slips that it would let pass."""

import argparse
import logging
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from hive_mega.config.loading import describe_fault
from hive_mega.config.options import Options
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


def add_options(group: argparse._ActionsContainer, options: type[Options], *names: str, **how: Any) -> None:
    """A flag for each of these fields. One that is left out is None."""
    for name in names:
        field, flag = options.model_fields[name], f"--{name.replace('_', '-')}"
        value: dict[str, Any] = {"type": partial(_checked_value, flag, field), "metavar": field.title}
        kind = {"action": "store_true"} if field.annotation is bool else value
        group.add_argument(flag, help=field.description, required=field.is_required(), **kind | how)


def _checked_value(flag: str, field: FieldInfo, text: str) -> Any:
    try:
        return TypeAdapter(field.rebuild_annotation(), config=Options.model_config).validate_python(text)
    except ValidationError as error:
        raise UserError(describe_fault({**error.errors()[0], "loc": [flag]})) from None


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
