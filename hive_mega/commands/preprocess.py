"""Turn conversations and their images into a data set for training."""

import argparse
import re
from typing import Any

from hive_mega.commands.recipe import add_recipe_arguments, read_request
from hive_mega.errors import UserError
from hive_mega.paths import local_path

ENCODING_KEYS = ("data.max_tiles", "data.max_tokens", "model.vision.tile_size", "model.vision.patch_size")
MAX_TASKS = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    add = parser.add_argument
    add("--input", nargs="+", action="extend", required=True, help="files, folders or globs")
    add("--exclude", action="append", metavar="PATTERN", help="leave out input files, as in '*speech*'")
    add("--output", type=local_path, required=True, metavar="DATA", help="the folder to make")
    add(
        "--images",
        type=local_path,
        metavar="DIR",
        help="where image paths start (default: beside each input)",
    )
    add("--allow-outside-images", action="store_true", help="follow paths and links out of that folder")
    add("--tokenizer", metavar="PATH", help="a file, a folder, a hub name or an earlier data set")
    add("--valid-share", type=float, metavar="SHARE", help="hold this share out, by image, as DATA/valid")
    add("--max-skipped", type=float, metavar="SHARE", help="stop past this share of bad rows (default: 0.2)")
    add("--shard-mib", type=float, metavar="MIB", help="size of a shard (default: 64)")
    add("--seed", type=int, help="seed of the shuffle and the split (default: 0)")
    add("--workers", type=int, help="processes (default: one per core)")
    add("--preview", type=local_path, metavar="FILE.png", help="draw a few samples as the model sees them")
    split = parser.add_mutually_exclusive_group()
    split.add_argument("--task", metavar="K/N", help="encode only part K of N, counted from 0")
    split.add_argument("--merge", type=int, metavar="N", help="make the data set once all N parts are done")


def run(arguments: argparse.Namespace) -> None:
    from hive_mega.data.corpus import Corpus
    from hive_mega.data.layout import NOTES
    from hive_mega.data.pieces import Task
    from hive_mega.data.preprocess import Options, Preprocessing
    from hive_mega.data.preview import draw_preview
    from hive_mega.data.report import summarize
    from hive_mega.data.sample import Encoding

    _take_settings_from_inputs(arguments)
    request = read_request(arguments)
    config = request.config()
    task = Task(*_parse_task(arguments.task)) if arguments.task else None
    _check_last_step(arguments)
    given: dict[str, Any] = vars(arguments) | {"tokenizer": arguments.tokenizer or config.data.tokenizer}
    options = Options(
        **{name: given[name] for name in Options.__dataclass_fields__ if given[name] is not None}
    )
    job = Preprocessing(arguments.input, arguments.output, Encoding.of(config), options)
    used = ENCODING_KEYS if arguments.tokenizer else (*ENCODING_KEYS, "data.tokenizer")
    if idle := [key for key in request.departures(config) if key not in used]:
        print(f"no effect on preprocessing: {', '.join(idle)}")

    if task:
        tally = job.encode(task)
        print(
            f"task {arguments.task} read {tally.read:,} rows; after all tasks, run with --merge {task.total}"
        )
        return
    if not arguments.merge:
        job.encode(Task())
    report = job.merge(arguments.merge or 1)
    print(f"wrote {arguments.output}\n{summarize(report)}")
    if report["skipped"] or report["cut"]:
        print(f"{arguments.output / NOTES} lists each skipped or cut row")
    if arguments.preview:
        draw_preview(Corpus(str(arguments.output), config.data), arguments.preview)


def _take_settings_from_inputs(arguments: argparse.Namespace) -> None:
    """--input takes any number of names, so it also swallows the KEY=VALUE settings that follow it."""
    settings = [name for name in arguments.input[1:] if re.match(r"\w+(\.\w+)+=", name)]
    arguments.input = [name for name in arguments.input if name not in settings]
    arguments.overrides = [*arguments.overrides, *settings]


def _parse_task(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not int(match[1]) < int(match[2]) <= MAX_TASKS:
        raise UserError(f"--task {text} must be K/N with K from 0 to N-1, and N at most {MAX_TASKS:,}")
    return int(match[1]), int(match[2])


def _check_last_step(arguments: argparse.Namespace) -> None:
    if arguments.merge is not None and not 1 <= arguments.merge <= MAX_TASKS:
        raise UserError(f"--merge must be the number of tasks, from 1 to {MAX_TASKS:,}")
    if preview := arguments.preview:
        if preview.suffix.lower() != ".png" or preview.exists():
            raise UserError(f"--preview {preview} must be a new file ending in .png")
        if not preview.parent.is_dir() and preview.parent.resolve() != arguments.output.resolve():
            raise UserError(f"the folder of --preview {preview} does not exist")
