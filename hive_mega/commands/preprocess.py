"""Turn conversations and their images into a data set for training."""

import argparse
import re
from functools import partial
from pathlib import Path
from typing import Any

from hive_mega.commands.reading import add_reading_options, inputs_with_images
from hive_mega.commands.recipe import add_recipe_arguments, read_request
from hive_mega.config import Config, Request, describe_differences, flatten, settings_of
from hive_mega.errors import UserError
from hive_mega.paths import expanded, local_path

TILE_KEYS = ("model.vision.tile_size", "model.vision.patch_size")
USED_KEYS = (*TILE_KEYS, "data.max_tiles", "data.max_tokens", "model.init", "model.vision_init")
MAX_TASKS = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    add = parser.add_argument
    add_reading_options(parser, partial(add, required=True), add)
    add("--output", type=local_path, required=True, metavar="DATA", help="the folder to make")
    add("--tokenizer", metavar="PATH", help="a file, a folder, a hub name, a model or a data set")
    add("--valid-share", type=float, metavar="SHARE", help="hold this share out as DATA/valid")
    add("--shard-mib", type=float, metavar="MIB", help="size of a shard (default: 64)")
    add("--seed", type=int, help="seed of the shuffle and the split (default: 0)")
    add("--workers", type=int, help="processes (default: one per core)")
    add("--preview", type=local_path, metavar="FILE.png", help="draw a few samples as the model sees them")
    split = parser.add_mutually_exclusive_group()
    split.add_argument("--task", metavar="K/N", help="encode only part K of N, counted from 0")
    split.add_argument("--merge", type=int, metavar="N", help="make the data set once all N parts are done")


def run(arguments: argparse.Namespace) -> None:
    from hive_mega.data.corpus import Corpus
    from hive_mega.data.encoding.sample import Encoding
    from hive_mega.data.format import NOTES
    from hive_mega.data.preprocess.passes import Options, Preprocessing
    from hive_mega.data.preprocess.pieces import Task
    from hive_mega.data.preprocess.preview import draw_preview
    from hive_mega.data.preprocess.report import summarize
    from hive_mega.data.reading.inputs import Source

    request = read_request(arguments)
    task = Task(*_parse_task(arguments.task)) if arguments.task else None
    _check_last_step(arguments)
    config, tokenizer = _fitted_to_model(request, arguments.tokenizer)
    given: dict[str, Any] = vars(arguments) | {"tokenizer": tokenizer, "images": None}
    options = Options(
        **{name: given[name] for name in Options.__dataclass_fields__ if given[name] is not None}
    )
    sources = [Source(*pair) for pair in inputs_with_images(arguments)]
    job = Preprocessing(sources, arguments.output, Encoding.of(config), options)
    used = USED_KEYS if arguments.tokenizer else (*USED_KEYS, "data.tokenizer")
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
    if report["examples"] or report["cut"]:
        print(f"{arguments.output / NOTES} lists each skipped or cut row")
    if arguments.preview:
        draw_preview(Corpus(str(arguments.output), config.data), arguments.preview)


def _fitted_to_model(request: Request, tokenizer: str | None) -> tuple[Config, str | None]:
    """With the tokenizer and the tiles of the weights that the user names, as training will want them."""
    from hive_mega.data.encoding.tokenizer import Tokenizer

    own = tokenizer or request.given.get("data.tokenizer")
    source = request.given.get("model.init") or (own if own and _is_our_model(Path(expanded(own))) else None)
    encoder, dictated = request.given.get("model.vision_init"), {}
    if encoder:
        from hive_mega.checkpoint.pretrained_encoder import encoder_settings

        dictated = flatten(encoder_settings(encoder), "model.vision.")
    if source:
        from hive_mega.checkpoint.pretrained import open_pretrained

        model = open_pretrained(source)
        dictated |= model.shape_settings
        if Tokenizer.is_in(model.folder):
            if own and Tokenizer.load(own).fingerprint != Tokenizer.load(model.folder).fingerprint:
                raise UserError(f"{source} has another tokenizer than {own}; leave one of them out")
            own = str(model.folder)
    config = request.config(dictated)
    tiles = {key: dictated[key] for key in TILE_KEYS if key in dictated}
    if differences := describe_differences(tiles, settings_of(config)):
        raise UserError(f"the data would not fit {source or encoder}: its {differences}")
    return config, own or config.data.tokenizer


def _is_our_model(folder: Path) -> bool:
    """A run, a checkpoint or an export, rather than only a tokenizer's folder."""
    if any((folder / name).exists() for name in ("checkpoints", "zarr.json")):
        return True
    return (folder / "config.json").is_file() and b'"hive"' in (folder / "config.json").read_bytes()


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
