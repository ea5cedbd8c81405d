"""Opens whatever a user names as a model. Only JSON, safetensors and zarr are read; no code is run."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import xxhash

from hive_mega.checkpoint.files import IMAGE_SETTINGS, faults_named, fetch, read_settings, read_tensors
from hive_mega.checkpoint.format import (
    Checkpoint,
    find_checkpoint,
    finished_steps,
    list_checkpoints,
)
from hive_mega.checkpoint.parents import PARENTS, parent_config, read_parent
from hive_mega.config import ModelConfig
from hive_mega.data.encoding.image_style import read_image_style
from hive_mega.errors import UserError, file_errors_explained
from hive_mega.model.backbones import Huginn
from hive_mega.model.hive import TELLING_WEIGHTS
from hive_mega.model.retrofit import choose_blocks, with_blocks
from hive_mega.model.weights import Weights
from hive_mega.paths import DIVERGED

log = logging.getLogger(__name__)

EXPORT_TYPE = "hive"
EXPORT_VERSION = 3  # Version 1 has no depth in its settings, and 2 no family.
EXPORT_PREFIX = "model."


@dataclass(frozen=True)
class Pretrained:
    config: ModelConfig
    weights: Weights
    folder: Path  # Holds the tokenizer, if the model brings one.
    checkpoint: Checkpoint | None = None
    max_tiles: int = 1  # The tile budget that it was trained with.
    caveat: str | None = None  # Why a run's newest checkpoint is not its result.
    is_parent: bool = False  # Whether it was trained without a loop, which may then lie anywhere.

    def looped(self, blocks: Mapping[str, int]) -> Self:
        """A parent with that many blocks in its prelude, its core or its coda."""
        if not self.is_parent:
            raise UserError(f"{self.folder} has its loop already, which cannot be moved")
        old = self.config.backbone
        new = old.model_copy(update=choose_blocks(old.blocks, blocks))
        config = self.config.model_copy(update={"backbone": new})
        return replace(self, config=config, weights=with_blocks(self.weights, old, new))

    @property
    def fingerprint(self) -> str:
        # Unmerged, since machines round a product differently.
        stored = self.checkpoint.arrays("weights") if self.checkpoint else self.weights
        rows = (stored[name].read(slice(64)) for name in TELLING_WEIGHTS if name in stored)
        return xxhash.xxh128_hexdigest(b"".join(each.float().numpy().tobytes() for each in rows))


@file_errors_explained()
def open_pretrained(source: str | Path) -> Pretrained:
    """A run (its newest checkpoint), a checkpoint, an export, Huginn or a parent: a folder or hub name."""
    folder = fetch(source, with_weights=False)  # They may be refused by their settings.
    if (folder / DIVERGED).is_file():
        saved = ", ".join(map(str, list_checkpoints(folder)[-5:])) or "it has none"
        raise UserError(f"{folder} has diverged; name one of its checkpoints from before that: {saved}")
    if path := find_checkpoint(folder):
        checkpoint = Checkpoint(path)
        record = checkpoint.record
        caveat = None if path == folder else _caveat(folder, record.step)
        weights = checkpoint.model_weights()
        return Pretrained(record.model, weights, path, checkpoint, record.max_tiles, caveat)
    kind, config = _read_config(source, folder)
    stored = read_tensors(folder := fetch(source))
    with faults_named(source):
        if kind == EXPORT_TYPE:
            weights = {name.removeprefix(EXPORT_PREFIX): tensor for name, tensor in stored.items()}
            max_tiles = read_settings(folder, IMAGE_SETTINGS)["max_tiles"]
            return Pretrained(config, weights, folder, max_tiles=max_tiles)
        if kind == Huginn.model_type:
            return Pretrained(config, Huginn(config.backbone).read_weights(stored), folder)
        max_tiles = read_image_style(folder, {}).max_tiles
        return Pretrained(*read_parent(config, stored), folder, max_tiles=max_tiles, is_parent=True)


@file_errors_explained()
def open_shape(source: str | Path) -> Pretrained:
    """The same without weights, which are not downloaded."""
    folder = fetch(source, with_weights=False)
    if find_checkpoint(folder):
        return replace(open_pretrained(folder), weights={})
    kind, config = _read_config(source, folder)
    return Pretrained(config, {}, folder, is_parent=kind in PARENTS)


def open_for_inference(source: str | Path) -> Pretrained:
    """Looking at a run while it trains is usual, so that is only reported."""
    pretrained = open_pretrained(source)
    if pretrained.caveat:
        log.warning("%s; using %s", pretrained.caveat, pretrained.folder.name)
    return pretrained


def _caveat(run: Path, step: int) -> str | None:
    finished = finished_steps(run)
    if not finished:
        return f"{run} has not finished"
    return None if finished == step else f"{run} has no checkpoint of its last step, {finished}"


def export_config(settings: Mapping[str, Any]) -> ModelConfig:
    """From an export's config.json."""
    if settings["format_version"] > EXPORT_VERSION:
        raise UserError("this export was written by a newer hive-mega; upgrade to open it")
    return ModelConfig.model_validate(settings["hive"])


def _read_config(source: str | Path, folder: Path) -> tuple[str, ModelConfig]:
    """With its model_type."""
    if not (folder / "config.json").exists():
        raise UserError(f"{folder} holds no finished checkpoint, and no config.json of an export")
    settings = read_settings(folder)
    with faults_named(source):
        kind = str(settings.get("model_type"))
        if kind == EXPORT_TYPE:
            return kind, export_config(settings)
        if kind == Huginn.model_type:
            return kind, Huginn.read_settings(settings)
        if kind in PARENTS:
            return kind, parent_config(folder, settings)
    known = ", ".join((EXPORT_TYPE, Huginn.model_type, *PARENTS))
    raise UserError(f"{source} cannot be looped: its model_type is {kind}, and not one of {known}")
