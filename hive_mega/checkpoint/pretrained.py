"""Opens whatever a user names as a model. Only JSON, safetensors and zarr are read; no code is run."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from pydantic import ValidationError

from hive_mega.checkpoint.format import (
    DIVERGED,
    Checkpoint,
    find_checkpoint,
    finished_steps,
    list_checkpoints,
)
from hive_mega.config import ModelConfig, flatten
from hive_mega.console import BarIfSlow
from hive_mega.errors import UserError, file_errors_explained, first_line
from hive_mega.model.backbones import FAMILIES
from hive_mega.model.hive import TELLING_WEIGHTS
from hive_mega.model.weights import Weights, open_safetensors
from hive_mega.paths import expanded

log = logging.getLogger(__name__)

EXPORT_TYPE = "hive"
EXPORT_VERSION = 2  # Version 1 has no depth in its settings.
EXPORT_PREFIX = "model."
IMAGE_SETTINGS = "preprocessor_config.json"
HUB_FILES = ["*.json", "*.safetensors", "tokenizer.model"]


@dataclass(frozen=True)
class Pretrained:
    config: ModelConfig
    weights: Weights
    folder: Path  # Holds the tokenizer, if the model brings one.
    checkpoint: Checkpoint | None = None
    max_tiles: int = 1  # The tile budget that it was trained with.
    caveat: str | None = None  # Why a run's newest checkpoint is not its result.

    @property
    def shape_settings(self) -> dict[str, Any]:
        shape = self.config.model_dump(mode="json", include={"backbone", "vision", "rule"}, exclude_none=True)
        return flatten(shape, "model.")

    @property
    def fingerprint(self) -> str:
        rows = (self.weights[name].read(slice(64)) for name in TELLING_WEIGHTS if name in self.weights)
        return xxhash.xxh128_hexdigest(b"".join(each.float().numpy().tobytes() for each in rows))


@file_errors_explained()
def open_pretrained(source: str | Path) -> Pretrained:
    """A run (its newest checkpoint), a checkpoint, an export, or a Huginn folder or hub name."""
    folder = fetch(source)
    if (folder / DIVERGED).is_file():
        saved = ", ".join(map(str, list_checkpoints(folder)[-5:])) or "it has none"
        raise UserError(f"{folder} has diverged; name one of its checkpoints from before that: {saved}")
    if path := find_checkpoint(folder):
        checkpoint = Checkpoint(path)
        record = checkpoint.record
        caveat = None if path == folder else _caveat(folder, record.step)
        weights = checkpoint.arrays("weights")
        return Pretrained(record.model, weights, path, checkpoint, record.max_tiles, caveat)
    if not (folder / "config.json").exists():
        raise UserError(f"{folder} holds no finished checkpoint, and no config.json of an export")
    settings = read_settings(folder)
    model_type = settings.get("model_type")
    try:
        if model_type == EXPORT_TYPE:
            return _open_export(folder, settings)
        if family := FAMILIES.get(str(model_type)):
            config = family.read_settings(settings)
            return Pretrained(config, family(config.backbone).read_weights(read_tensors(folder)), folder)
    except (KeyError, ValidationError) as error:
        key = ".".join(map(str, error.errors()[0]["loc"])) if isinstance(error, ValidationError) else error
        raise UserError(f"{folder} has a missing or impossible setting: {key}") from None
    raise UserError(f"{source} is not a HIVE or Huginn model: its model_type is {model_type}")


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


def _open_export(folder: Path, settings: Mapping[str, Any]) -> Pretrained:
    config = export_config(settings)
    weights = {name.removeprefix(EXPORT_PREFIX): tensor for name, tensor in read_tensors(folder).items()}
    return Pretrained(config, weights, folder, max_tiles=read_settings(folder, IMAGE_SETTINGS)["max_tiles"])


def fetch(source: str | Path) -> Path:
    """A local folder as it is; a hub name, downloaded or from the hub's cache."""
    if Path(source := expanded(source)).is_dir():
        return Path(source)
    try:
        return Path(snapshot_download(source, allow_patterns=HUB_FILES, tqdm_class=BarIfSlow))
    except HFValidationError:
        raise UserError(f"{source}: no such folder") from None
    except OSError as error:
        raise UserError(
            f"{source} is no folder, and the Hugging Face hub did not serve it: {first_line(error)}"
        ) from None


def read_settings(folder: Path, name: str = "config.json") -> dict[str, Any]:
    try:
        return json.loads((folder / name).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} holds no readable {name} ({error})") from None


def read_tensors(folder: Path) -> Weights:
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise UserError(f"{folder} has no .safetensors weights; pickled ones are never loaded")
    return open_safetensors(files)
