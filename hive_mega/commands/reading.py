"""The options that say what to read, shared by preprocessing and evaluation."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hive_mega.api.options import ReadingOptions
from hive_mega.errors import UserError
from hive_mega.paths import local_path

SETTING = re.compile(r"(\w+(\.\w+)+|precision|compile)=")


class _InOrder(argparse.Action):
    """Keeps --input and --images in one list, since their order pairs them."""

    def __call__(self, _parser: Any, namespace: argparse.Namespace, values: Any, _option: Any = None) -> None:
        if self.dest != "images" and "overrides" in namespace:  # It swallows the settings that follow it.
            namespace.swallowed = [*namespace.swallowed, *filter(SETTING.match, values[1:])]
            values = [values[0], *(word for word in values[1:] if not SETTING.match(word))]
        added = [values] if self.dest == "images" else values
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), *added])
        if self.dest != "columns":
            namespace.in_order = [*namespace.in_order, values]


def add_reading_options(
    parser: argparse.ArgumentParser, add_input: Callable[..., Any], add: Callable[..., Any]
) -> None:
    parser.set_defaults(in_order=[], swallowed=[])
    add_input("--input", nargs="+", action=_InOrder, help="files, folders, globs or data sets of the hub")
    add(
        "--images",
        type=local_path,
        action=_InOrder,
        metavar="DIR",
        help="the folder or zip file where image paths start; one for all inputs, or one after each",
    )
    add("--allow-outside-images", action="store_true", help="follow paths and links out of that folder")
    add(
        "--columns",
        nargs="+",
        action=_InOrder,
        metavar="ROLE=FIELD",
        help="which field is the question, answer, image, system or plain text, or to ignore",
    )
    add("--exclude", action="append", metavar="PATTERN", help="leave out input files, as in '*speech*'")
    add("--max-skipped", type=float, metavar="SHARE", help="stop past this share of bad rows (default: 0.2)")


def options_for(kind: type[ReadingOptions], arguments: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(arguments, name) for name in kind.model_fields}
    if arguments.input:
        return options | {"input": _inputs_with_images(arguments), "images": None}
    return options | {"images": arguments.images and arguments.images[0]}


def _inputs_with_images(arguments: argparse.Namespace) -> list[tuple[str, Path | None]]:
    folders: list[Path] = arguments.images or []
    groups = [each for each in arguments.in_order if isinstance(each, list)]
    if len(folders) <= 1:
        return [(name, next(iter(folders), None)) for name in arguments.input]
    kinds = "".join("i" if isinstance(each, list) else "f" for each in arguments.in_order)
    if len(folders) == len(groups) and not re.search("iffi", kinds):
        return [(name, folder) for names, folder in zip(groups, folders, strict=True) for name in names]
    if len(folders) == len(arguments.input) and len(groups) == 1:
        return list(zip(arguments.input, folders, strict=True))
    following = zip(arguments.in_order, [*arguments.in_order[1:], None], strict=True)
    pairs = [
        (names, after if isinstance(after, Path) else None)
        for names, after in following
        if isinstance(names, list)
    ]
    if sum(folder is not None for _, folder in pairs) < len(folders):
        raise UserError("it is unclear which --images is for which input; put each right after its --input")
    return [(name, folder) for names, folder in pairs for name in names]
