"""A padded batch's rows, each with its own tiles."""

import numpy as np
import torch
from torch import Tensor

from hive_mega.config import ModelConfig
from hive_mega.data.encoding.sample import Sample
from hive_mega.errors import UserError


def check_shapes(input_ids: Tensor, **others: Tensor | None) -> None:
    if input_ids.ndim != 2:
        raise UserError("input_ids must have the shape (rows, tokens)")
    for name, each in others.items():
        if each is not None and each.shape != input_ids.shape:
            raise UserError(f"{name} must have the shape of input_ids, {tuple(input_ids.shape)}")


def real_tokens(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    check_shapes(input_ids, attention_mask=attention_mask)
    return torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()


def check_inputs(config: ModelConfig, ids: Tensor, tiles: Tensor | None) -> None:
    """`ids` are without padding."""
    rows = config.backbone.vocab_rows
    if odd := {*ids[(ids < 0) | (ids >= rows)].tolist()} - {config.image_token}:
        hint = "" if config.vision else "; it has no vision encoder, so it takes no image token"
        raise UserError(f"input_ids hold {min(odd)}, and this model has the ids 0 to {rows - 1}{hint}")
    vision, given = config.vision, 0 if tiles is None else len(tiles)
    if vision is None:
        if given:
            raise UserError("this model has no vision encoder, so it takes no pixel_values")
        return
    shape = (3, vision.tile_size, vision.tile_size)
    if tiles is not None and (tiles.dtype, tiles.shape[1:]) != (torch.uint8, shape):
        raise UserError(f"pixel_values must be uint8 tiles of shape {shape}, as HiveProcessor makes them")
    if (found := ids.tolist().count(config.image_token)) != given * vision.tokens_per_tile:
        raise UserError(
            f"input_ids have {found} image tokens, and the tiles of pixel_values need "
            f"{given * vision.tokens_per_tile}; give the text and its images to the processor together"
        )


def as_prompts(config: ModelConfig, input_ids: Tensor, is_real: Tensor, tiles: Tensor | None) -> list[Sample]:
    check_inputs(config, input_ids[is_real], tiles)
    if not is_real.any(1).all():
        raise UserError("a prompt is empty")
    rows = [ids[kept].cpu().numpy() for ids, kept in zip(input_ids, is_real, strict=True)]
    if tiles is None or config.vision is None:
        own_tiles = [np.empty(0, np.uint8)] * len(rows)
    else:
        counts = [(ids == config.image_token).sum() // config.vision.tokens_per_tile for ids in rows]
        own_tiles = np.split(tiles.cpu().numpy(), np.cumsum(counts)[:-1])
    return [Sample(ids, np.zeros(len(ids), bool), own) for ids, own in zip(rows, own_tiles, strict=True)]
