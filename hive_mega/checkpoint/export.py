"""Writes a model as a Hugging Face style folder, one shard in memory at a time."""

import json
import math
import shutil
import tempfile
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from hive_mega.checkpoint.pretrained import (
    EXPORT_PREFIX,
    EXPORT_TYPE,
    EXPORT_VERSION,
    IMAGE_SETTINGS,
    Pretrained,
    open_for_inference,
)
from hive_mega.data.encoding.huginn_chat import HEADER_NAMES
from hive_mega.data.encoding.prompts import prompt_encoding
from hive_mega.data.encoding.tokenizer import SPELLINGS, Tokenizer
from hive_mega.errors import UserError
from hive_mega.model.backbones import Huginn
from hive_mega.model.hive import HiveModel
from hive_mega.model.weights import WHOLE, Weights, renamed

SHARD_BYTES = 4 * 10**9
TEXT_SPECIALS = 5  # The first of SPELLINGS. Huginn's tokenizer has its own names for the ids of the others.
CHAT_TEMPLATE = (
    "<|begin_text|>{% for message in messages %}"
    "<|begin_header|>{{ ROLES[message.role] }}<|end_header|>\n\n{{ message.content | trim }}<|end_turn|>"
    "{% endfor %}{% if add_generation_prompt %}<|begin_header|>{{ ROLES.assistant }}<|end_header|>\n\n"
    "{% else %}<|end_text|>{% endif %}"
).replace("ROLES", repr(HEADER_NAMES))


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


def _write_export(
    folder: Path, pretrained: Pretrained, dtype: torch.dtype, backbone_only: bool, shard_bytes: int
) -> None:
    config = pretrained.config
    if backbone_only:
        if config.rule:
            raise UserError(f"--backbone would lose model.rule={config.rule}, for which Huginn has no place")
        settings, weights, tables = Huginn(config.backbone).stored(pretrained.weights, config.depth)
    else:
        settings = {
            "model_type": EXPORT_TYPE,
            "architectures": ["HiveForCausalLM"],
            "hive": config.model_dump(),
        }
        weights, tables = renamed(pretrained.weights, {"": EXPORT_PREFIX}), {}
        _write_json(folder / IMAGE_SETTINGS, asdict(prompt_encoding(config, pretrained.max_tiles)))
    if Tokenizer.is_in(pretrained.folder):
        tokenizer = Tokenizer.load(pretrained.folder)
        _write_tokenizer(folder, tokenizer, config.backbone.context)
        special = tokenizer.special
        ids = {
            "bos_token_id": special.begin_text,
            "eos_token_id": tokenizer.stop_ids,
            "pad_token_id": special.end_text,
        }
        _write_json(folder / "generation_config.json", ids)
    dtype_name = str(dtype).removeprefix("torch.")
    _write_json(folder / "config.json", settings | {"format_version": EXPORT_VERSION, "dtype": dtype_name})
    dtypes = dict.fromkeys(weights, dtype) | dict.fromkeys(tables, torch.float32)
    _write_weights(folder, {**weights, **tables}, dtypes, shard_bytes)
    (folder / "README.md").write_text(_model_card(pretrained, weights, backbone_only), encoding="utf-8")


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


def _write_tokenizer(folder: Path, tokenizer: Tokenizer, context: int) -> None:
    tokenizer.save(folder)
    specials = zip(tokenizer.special, SPELLINGS[:TEXT_SPECIALS], strict=False)
    settings = {
        "added_tokens_decoder": {
            i: {"content": text, "special": True, "normalized": False} for i, text in specials
        },
        "bos_token": "<|begin_text|>",
        "eos_token": "<|end_text|>",
        "pad_token": "<|end_text|>",
        "chat_template": CHAT_TEMPLATE,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context,
    }
    if tokenizer.file_name == "tokenizer.json":  # SentencePiece's class is found through config.json.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    _write_json(folder / "tokenizer_config.json", settings)


def _model_card(pretrained: Pretrained, weights: Weights, backbone_only: bool) -> str:
    template = resources.files(__package__) / ("backbone_card.md" if backbone_only else "model_card.md")
    config, checkpoint = pretrained.config, pretrained.checkpoint
    vision = config.vision
    return template.read_text(encoding="utf-8").format(
        backbone=config.backbone,
        depth=config.depth,
        rule=f"\n| Rule for the state | `{config.rule}`; register it first |" if config.rule else "",
        parameters=sum(math.prod(each.shape) for each in weights.values()),
        step=checkpoint.record.step if checkpoint else "not recorded",
        encoder=f"`{vision.encoder}`, cues from blocks {list(vision.taps)}" if vision else "none",
        images=f"up to {pretrained.max_tiles} tiles of {vision.tile_size} px and a thumbnail"
        if vision
        else "none",
    )


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
