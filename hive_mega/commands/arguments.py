"""The arguments that several commands share: a recipe, a model to run, and the inputs to read."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hive_mega.commands.parsing import add_options
from hive_mega.config import RECIPES, STAGES, Request
from hive_mega.config.options import ExamOptions, ModelOptions, ReadingOptions
from hive_mega.errors import UserError
from hive_mega.eval.paper import SUITE
from hive_mega.generate.decoding import EXIT_THRESHOLD, Decoding
from hive_mega.paths import local_path

SETTING = re.compile(r"(\w+(\.\w+)+|precision|compile)=")
MODEL_HELP = "a run, a checkpoint, an export, or a pretrained model's folder or hub name"


def add_recipe_arguments(
    parser: argparse.ArgumentParser, launched: bool = False, needs_stage: bool = True
) -> None:
    add = parser.add_argument
    if launched:
        add("--local_rank", help=argparse.SUPPRESS)  # The deepspeed launcher passes it.
    add("--recipe", required=True, metavar="NAME|FILE.yaml", help=f"{', '.join(RECIPES)}, or your own")
    add("--stage", type=int, choices=STAGES, required=needs_stage)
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


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group, usual = parser.add_argument_group("running the model"), "default: bf16 on a GPU, fp32 on a CPU"
    group.add_argument("--precision", choices=("fp32", "bf16", "fp8"), help=usual)
    add_options(group, ModelOptions, "device", "compile", "max_tiles")
    add_options(group, Decoding, "seed")


def add_early_exit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--early-exit",
        nargs="?",
        type=float,
        const=EXIT_THRESHOLD,
        metavar="THRESHOLD",
        help=f"leave the loop once norm_diff is below the threshold (default: {EXIT_THRESHOLD})",
    )


def add_question_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("questions")
    choose = group.add_mutually_exclusive_group(required=True).add_argument
    about_tasks = f"lmms-eval's tasks; '{SUITE}' is the paper's suite"
    choose("--tasks", nargs="+", action="extend", metavar="TASK", help=about_tasks)
    add_options(group, ExamOptions, "limit", "batch_size")

    group = parser.add_argument_group("with --input")
    add_reading_options(group, choose)
    add_options(group, ExamOptions, "metrics", "by", nargs="+", action="extend", type=str)
    add_options(group, ExamOptions, "shuffle_images")
    add_options(parser.add_argument_group("with --tasks"), ExamOptions, "judge", "include_path", "log_dir")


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


def add_reading_options(group: argparse._ActionsContainer, add_input: Callable[..., Any]) -> None:
    add = group.add_argument
    group.set_defaults(in_order=[], swallowed=[])
    add_input("--input", nargs="+", action=_InOrder, help="files, folders, globs or data sets of the hub")
    add(
        "--images",
        type=local_path,
        action=_InOrder,
        metavar="DIR",
        help="the folder or zip file where image paths start; one for all inputs, or one after each",
    )
    add_options(group, ReadingOptions, "allow_outside_images")
    add(
        "--columns",
        nargs="+",
        action=_InOrder,
        metavar="ROLE=FIELD",
        help="which field is the question, answer, image, system or plain text, or to ignore",
    )
    add_options(group, ReadingOptions, "exclude", action="extend")
    add_options(group, ReadingOptions, "max_skipped")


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
