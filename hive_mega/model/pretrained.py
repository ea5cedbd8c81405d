"""Opens whatever a user names as a model. Only JSON, safetensors and zarr are read; no code is run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from pydantic import ValidationError

from hive_mega.config import ModelConfig
from hive_mega.console import BarIfSlow
from hive_mega.errors import UserError
from hive_mega.model import huginn
from hive_mega.model.checkpoint import Checkpoint, find_checkpoint
from hive_mega.model.weights import Weights, open_safetensors

EXPORT_TYPE = "hive"
EXPORT_VERSION = 1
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


def open_pretrained(source: str | Path) -> Pretrained:
    """A run (its newest checkpoint), a checkpoint, an export, or a Huginn folder or hub name."""
    folder = fetch(source)
    if path := find_checkpoint(folder):
        checkpoint = Checkpoint(path)
        record = checkpoint.record
        return Pretrained(record.model, checkpoint.arrays("weights"), path, checkpoint, record.max_tiles)
    if not (folder / "config.json").exists():
        raise UserError(f"{folder} holds no finished checkpoint, and no config.json of an export")
    settings = read_settings(folder)
    model_type = settings.get("model_type")
    try:
        if model_type == EXPORT_TYPE:
            return _open_export(folder, settings)
        if model_type == huginn.MODEL_TYPE:
            config = ModelConfig(backbone=huginn.backbone_config(settings), vision=None)
            return Pretrained(config, huginn.backbone_weights(read_tensors(folder)), folder)
    except (KeyError, ValidationError) as error:
        key = ".".join(map(str, error.errors()[0]["loc"])) if isinstance(error, ValidationError) else error
        raise UserError(f"{folder} has a missing or impossible setting: {key}") from None
    raise UserError(f"{source} is not a HIVE or Huginn model: its model_type is {model_type}")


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
    if Path(source).is_dir():
        return Path(source)
    try:
        return Path(snapshot_download(str(source), allow_patterns=HUB_FILES, tqdm_class=BarIfSlow))
    except HFValidationError:
        raise UserError(f"{source}: no such folder") from None
    except OSError as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"{source} is no folder, and the Hugging Face hub did not serve it: {reason}"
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
