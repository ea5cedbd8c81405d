"""Making a data set that fits a recipe's stage."""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hive_mega.api.process import borrowed_process
from hive_mega.config import ORIGINS, Config, Request, describe_differences, settings_of
from hive_mega.config.model import HUGINN
from hive_mega.config.options import MAX_TASKS, PreprocessingOptions
from hive_mega.data.corpus import Corpus
from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.encoding.tokenizer import HUB_NAME, Tokenizer
from hive_mega.data.format import NOTES, REPORT
from hive_mega.data.preprocess.passes import Preprocessing
from hive_mega.data.preprocess.pieces import Task
from hive_mega.data.preprocess.preview import draw_preview
from hive_mega.data.preprocess.report import summarize
from hive_mega.errors import UserError, file_errors_explained
from hive_mega.paths import expanded

log = logging.getLogger(__name__)

TILE_KEYS = tuple(f"model.vision.{name}" for name in ("family", "tile_size", "patch_size", "merge"))
USED_KEYS = (*TILE_KEYS, "data.max_tiles", "data.max_tokens", "model.init", "model.vision_init")


def run_preprocessing(
    recipe: str | Path,
    stage: int,
    settings: Mapping[str, Any] | None = None,
    *,
    config: str | Path | Sequence[str | Path] = (),
    **options: Any,
) -> dict[str, Any]:
    """Make a data set as `hive-mega preprocess` does, with its options: `input`, `output` and so on.

    Returns its report, or for one `task` the rows `read`. Under a launcher every rank calls this, and
    rank 0 works while the others wait, unless each has a `task`.
    """
    request = Request.parse(recipe, stage, config, settings=settings)
    given = PreprocessingOptions.checked(**options)
    with borrowed_process() as launch, file_errors_explained():
        if launch.ranks == 1 or given.task:
            return preprocess_stage(request, given, log.info)
        from hive_mega.cluster.raising_watchdog import RaisingWatchdog

        with RaisingWatchdog(launch):
            if launch.rank == 0:
                preprocess_stage(request, given, log.info)
        return json.loads((given.output / REPORT).read_bytes())


def preprocess_stage(
    request: Request, given: PreprocessingOptions, say: Callable[[str], None]
) -> dict[str, Any]:
    task = _parse_task(given.task) if given.task else None
    _check_options(given)
    config, tokenizer = _fitted_to_model(request, given.tokenizer)
    job = Preprocessing(Encoding.of(config), given.model_copy(update={"tokenizer": tokenizer}))
    used = USED_KEYS if given.tokenizer else (*USED_KEYS, "data.tokenizer")
    if idle := [key for key in request.departures(config) if key not in used]:
        say(f"no effect on preprocessing: {', '.join(idle)}")

    if task:
        tally = job.encode(task)
        say(f"task {given.task} read {tally.read:,} rows; after all tasks, run with --merge {task.total}")
        return {"read": tally.read}
    if not given.merge:
        job.encode(Task())
    report = job.merge(given.merge or 1)
    say(f"wrote {given.output}\n{summarize(report)}")
    if report["examples"] or report["cut"]:
        say(f"{given.output / NOTES} lists each skipped or cut row")
    if given.preview:
        draw_preview(Corpus(str(given.output), config.data), given.preview)
    return report


def _fitted_to_model(request: Request, tokenizer: str | None) -> tuple[Config, str | None]:
    """With the tokenizer and the tiles of the weights that the user names, as training will want them."""
    # Weights that a recipe file names count only if they are here: an earlier stage may be yet to train.
    origins = {key: request.setting(key) for key in ORIGINS if request.own_recipe.get(key)}
    named = {key: name for key, name in origins.items() if name and Path(name).is_dir()} | {**request.given}
    if "model.vision_init" in origins and "model.vision.patch_size" not in request.own_recipe:
        named = {"model.vision_init": origins["model.vision_init"]} | named  # Only it knows the tiles.
    own = tokenizer or named.get("data.tokenizer")
    source = named.get("model.init") or (own if own and _is_our_model(Path(expanded(own))) else None)
    source = source or (None if "model.init" in named else _recipes_parent(request))
    encoder, dictated, suiting = named.get("model.vision_init"), {}, {}
    if encoder:
        from hive_mega.checkpoint.pretrained_encoder import encoder_settings, suiting_settings

        dictated = encoder_settings(encoder, with_weights=False)
        suiting = suiting_settings(request, dictated)
    if source:
        from hive_mega.checkpoint.pretrained import open_shape
        from hive_mega.job.starting_weights import refuse_second_encoder, shape_settings

        model = open_shape(source)
        dictated |= shape_settings(request, model)
        if model.is_parent:
            refuse_second_encoder(request, model)
            if not (own or Tokenizer.is_in(model.folder)):
                raise UserError(
                    f"{source} has no tokenizer.json; save its tokenizer there, or give --tokenizer"
                )
        if Tokenizer.is_in(model.folder):
            if own and Tokenizer.load(own).fingerprint != Tokenizer.load(model.folder).fingerprint:
                raise UserError(f"{source} has another tokenizer than {own}; leave one of them out")
            own = str(model.folder)
    config = request.config(suiting | dictated)
    tiles = {key: dictated[key] for key in TILE_KEYS if key in dictated}
    if differences := describe_differences(tiles, settings_of(config)):
        raise UserError(f"the data would not fit {source or encoder}: its {differences}")
    return config, own or config.data.tokenizer


def _recipes_parent(request: Request) -> str | None:
    """What its first stage starts from. Huginn's tiles and tokenizer are the recipe's own."""
    name = replace(request, stage=min(request.recipe.stages)).setting("model.init") or ""
    is_on_hub = re.fullmatch(HUB_NAME, name) and not Path(name).parent.is_dir()
    return name if name and name != HUGINN and (is_on_hub or Path(name).is_dir()) else None


def _is_our_model(folder: Path) -> bool:
    """A run, a checkpoint or an export, rather than only a tokenizer's folder."""
    if any((folder / name).exists() for name in ("checkpoints", "zarr.json")):
        return True
    return (folder / "config.json").is_file() and b'"hive"' in (folder / "config.json").read_bytes()


def _parse_task(text: str) -> Task:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not int(match[1]) < int(match[2]) <= MAX_TASKS:
        raise UserError(f"--task {text} must be K/N with K from 0 to N-1, and N at most {MAX_TASKS:,}")
    return Task(int(match[1]), int(match[2]))


def _check_options(given: PreprocessingOptions) -> None:
    if not given.input or (given.task and given.merge):
        raise UserError("preprocessing takes an input, and at most one of task and merge")
    if preview := given.preview:
        if preview.suffix.lower() != ".png" or preview.exists():
            raise UserError(f"--preview {preview} must be a new file ending in .png")
        if not preview.parent.is_dir() and preview.parent.resolve() != given.output.resolve():
            raise UserError(f"the folder of --preview {preview} does not exist")
