"""A pretrained timm ViT, from a hub name or a folder."""

from typing import Any

import timm
import torch
from timm.layers import resample_abs_pos_embed

from hive_mega.checkpoint.pretrained import fetch, read_settings, read_tensors
from hive_mega.config import VisionConfig
from hive_mega.errors import UserError
from hive_mega.model.vision import ENCODER, create_encoder
from hive_mega.model.weights import WHOLE, LazyTensor, Weights, check_weights


def encoder_settings(source: str) -> dict[str, Any]:
    """The `model.vision.*` settings that these weights dictate."""
    settings = read_settings(fetch(source))
    architecture, encoder = settings.get("architecture", ""), None
    if timm.is_model(architecture):
        with torch.device("meta"):
            encoder = timm.create_model(architecture, **settings.get("model_args", {}))
    if not isinstance(encoder, timm.models.VisionTransformer):
        raise UserError(f"{source} is not a timm ViT; InternViT is timm/vit_intern300m_patch14_448.ogvl_2pt5")
    return {
        "encoder": architecture,
        "patch_size": encoder.patch_embed.patch_size[0],
        "width": encoder.embed_dim,
        "heads": encoder.get_submodule("blocks.0.attn").num_heads,
        "blocks": len(encoder.blocks),
        "mean": settings["pretrained_cfg"]["mean"],
        "std": settings["pretrained_cfg"]["std"],
    }


def encoder_weights(source: str, config: VisionConfig) -> Weights:
    with torch.device("meta"):
        encoder = create_encoder(config)
    weights = dict(read_tensors(fetch(source)))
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
