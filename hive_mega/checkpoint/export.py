"""Writes a model as a Hugging Face style folder, one shard in memory at a time."""

import json
import math
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from hive_mega.checkpoint.cards import model_card
from hive_mega.checkpoint.files import IMAGE_SETTINGS
from hive_mega.checkpoint.pretrained import (
    EXPORT_PREFIX,
    EXPORT_TYPE,
    EXPORT_VERSION,
    Pretrained,
    open_for_inference,
)
from hive_mega.checkpoint.tokenizer_settings import (
    TOKENIZER_SETTINGS,
    generation_settings,
    tokenizer_file_settings,
)
from hive_mega.data.encoding.prompts import prompt_encoding
from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.errors import UserError
from hive_mega.model.backbones import Huginn
from hive_mega.model.hive import HiveModel
from hive_mega.model.weights import WHOLE, Weights, renamed

SHARD_BYTES = 4 * 10**9


def export_model(
    source: str | Path,
    output: Path,
    dtype: torch.dtype = torch.float32,
    backbone_only: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """`output` appears whole or not at all, and never in place of anything."""
    if output.exists() or output.is_symlink():
        raise UserError(f"{output} exists already; choose another --output")
    pretrained = open_for_inference(source)
    HiveModel.fitting(pretrained.config, pretrained.weights)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f"{output.name}.", output.parent) as staging:
            folder = Path(staging, "export")
            folder.mkdir()
            _write_export(folder, pretrained, dtype, backbone_only, shard_bytes)
            folder.rename(output)
    except (OSError, SafetensorError, shutil.Error) as error:
        raise UserError(f"cannot write {output}: {error}") from None


def write_image_settings(folder: Path, encoding: Encoding) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / IMAGE_SETTINGS, asdict(encoding) | {"processor_class": "HiveProcessor"})


def _without_vision(pretrained: Pretrained) -> Pretrained:
    config = pretrained.config.model_copy(update={"vision": None, "image_token": None})
    weights = {name: each for name, each in pretrained.weights.items() if not name.startswith("vision.")}
    return replace(pretrained, config=config, weights=weights, max_tiles=1)


def _write_export(
    folder: Path, pretrained: Pretrained, dtype: torch.dtype, backbone_only: bool, shard_bytes: int
) -> None:
    pretrained = _without_vision(pretrained) if backbone_only else pretrained
    config = pretrained.config
    # Llama's own format has no place for a loop.
    if as_huginn := backbone_only and config.backbone.family == "huginn":
        if config.rule:
            raise UserError(f"--backbone would lose model.rule={config.rule}, for which Huginn has no place")
        settings, weights, tables = Huginn(config.backbone).stored(pretrained.weights, config.depth)
    else:
        settings = {
            "model_type": EXPORT_TYPE,
            "architectures": ["HiveForCausalLM"],
            "hive": config.model_dump(mode="json"),
        }
        weights, tables = renamed(pretrained.weights, {"": EXPORT_PREFIX}), {}
        write_image_settings(folder, prompt_encoding(config, pretrained.max_tiles))
    settings |= {"format_version": EXPORT_VERSION, "dtype": str(dtype).removeprefix("torch.")}
    _write_json(folder / "config.json", settings)
    if Tokenizer.is_in(pretrained.folder):
        tokenizer = Tokenizer.load(pretrained.folder)
        tokenizer.save(folder)
        _write_json(
            folder / TOKENIZER_SETTINGS,
            tokenizer_file_settings(tokenizer, config.backbone.context, as_huginn),
        )
        _write_json(folder / "generation_config.json", generation_settings(tokenizer))
    dtypes = dict.fromkeys(weights, dtype) | dict.fromkeys(tables, torch.float32)
    _write_weights(folder, {**weights, **tables}, dtypes, shard_bytes)
    (folder / "README.md").write_text(model_card(pretrained, weights, as_huginn), encoding="utf-8")


def _write_weights(folder: Path, weights: Weights, dtypes: dict[str, torch.dtype], shard_bytes: int) -> None:
    sizes = {name: math.prod(tensor.shape) * dtypes[name].itemsize for name, tensor in weights.items()}
    shards: list[list[str]] = []
    for name in weights:
        if not shards or sum(sizes[each] for each in (*shards[-1], name)) > shard_bytes:
            shards.append([])
        shards[-1].append(name)
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = (
            f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        )
        tensors = {name: weights[name].read(WHOLE).to(dtypes[name]).contiguous() for name in names}
        save_file(tensors, folder / file, {"format": "pt"})
        del tensors
        shutil.copymode(folder / "config.json", folder / file)  # safetensors leaves it to its owner alone.
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
