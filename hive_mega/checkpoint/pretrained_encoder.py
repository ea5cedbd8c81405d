"""`model.vision_init`: a pretrained timm ViT, or the encoder that a VLM lends, by hub name or folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import resample_abs_pos_embed

from hive_mega.checkpoint.files import faults_named, fetch, read_settings, read_tensors
from hive_mega.checkpoint.parents.vision import VLMS, lent_weights, vision_settings
from hive_mega.config import Request, VisionConfig, flatten, settings_of, spread_taps
from hive_mega.errors import UserError
from hive_mega.model.encoder import create_encoder
from hive_mega.model.vision import ENCODER
from hive_mega.model.weights import WHOLE, LazyTensor, Weights, check_weights

NOT_LENT = {"family", "merge", "tile_size", "taps"}


def encoder_settings(source: str, with_weights: bool = True) -> dict[str, Any]:
    """The `model.vision.*` settings that these weights dictate."""
    return flatten(_vision_section(source, fetch(source, with_weights)), "model.vision.")


def _vision_section(source: str, folder: Path) -> dict[str, Any]:
    settings = read_settings(folder)
    if str(settings.get("model_type")) in VLMS:
        with faults_named(source):
            return vision_settings(folder, settings)[0].model_dump(mode="json", exclude=NOT_LENT)
    architecture, encoder = settings.get("architecture", ""), None
    if timm.is_model(architecture):
        with torch.device("meta"):
            encoder = timm.create_model(architecture, **settings.get("model_args", {}))
    if not isinstance(encoder, timm.models.VisionTransformer):
        raise UserError(
            f"{source} is no timm ViT, SmolVLM or InternVL -hf model; "
            "InternViT is timm/vit_intern300m_patch14_448.ogvl_2pt5"
        )
    return {
        "encoder": architecture,
        "patch_size": encoder.patch_embed.patch_size[0],
        "width": encoder.embed_dim,
        "heads": encoder.get_submodule("blocks.0.attn").num_heads,
        "blocks": len(encoder.blocks),
        "mean": settings["pretrained_cfg"]["mean"],
        "std": settings["pretrained_cfg"]["std"],
    }


def suiting_settings(request: Request, dictated: Mapping[str, Any]) -> dict[str, Any]:
    """A tile size and taps for the encoder that is dictated: the recipe's, or the nearest that fit it."""
    recipe = settings_of(replace(request, given={}).config())
    tile_size, taps = recipe["model.vision.tile_size"], recipe["model.vision.taps"]
    merge = request.given.get("model.vision.merge", recipe["model.vision.merge"])
    token_side, blocks = int(merge) * dictated["model.vision.patch_size"], dictated["model.vision.blocks"]
    return {
        "model.vision.tile_size": max(1, round(tile_size / token_side)) * token_side,
        "model.vision.taps": taps if max(taps, default=0) <= blocks else spread_taps(blocks, len(taps)),
    }


def encoder_weights(source: str, config: VisionConfig) -> Weights:
    with torch.device("meta"):
        encoder = create_encoder(config)
    folder = fetch(source)
    settings, weights = read_settings(folder), dict(read_tensors(folder))
    if str(settings.get("model_type")) in VLMS:
        with faults_named(source):
            weights = dict(lent_weights(vision_settings(folder, settings)[0], weights))
    if "pos_embed" in weights:  # It was trained for one image size, which need not be our tile's.
        resampled = resample_abs_pos_embed(
            weights["pos_embed"].read(WHOLE),
            new_size=list(encoder.patch_embed.grid_size),
            num_prefix_tokens=0 if encoder.no_embed_class else encoder.num_prefix_tokens,
        )
        weights["pos_embed"] = LazyTensor.of(resampled)
    weights = {f"{ENCODER}.{name}": tensor for name, tensor in weights.items()}
    check_weights(weights, encoder, ENCODER)
    return weights
