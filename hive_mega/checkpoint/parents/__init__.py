"""Parents: models in transformers' format that were trained without a loop, and get one here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hive_mega.checkpoint.parents.reading import refuse_unused, require
from hive_mega.checkpoint.parents.text import LANGUAGE_MODELS, is_tied, text_settings, text_weights
from hive_mega.checkpoint.parents.vision import VLMS, vision_settings, vision_weights
from hive_mega.config import ModelConfig
from hive_mega.model.fresh import fresh_weights
from hive_mega.model.retrofit import is_added
from hive_mega.model.weights import Weights

PARENTS = (*LANGUAGE_MODELS, *VLMS)


def parent_config(folder: Path, settings: Mapping[str, Any]) -> ModelConfig:
    """From its JSON files alone."""
    require(settings, {"quantization_config": None, "auto_map": None})
    kind = settings["model_type"]
    if kind in LANGUAGE_MODELS:
        return ModelConfig(backbone=text_settings(settings, kind), vision=None, depth=1)
    text = dict(settings.get("text_config") or {})
    if settings.get("tie_word_embeddings"):  # Where transformers 5 keeps it.
        text["tie_word_embeddings"] = True
    backbone = text_settings(text, text.get("model_type", VLMS[kind].language_model), "text_config.")
    vision, image_token = vision_settings(folder, settings)
    return ModelConfig(backbone=backbone, vision=vision, image_token=image_token, depth=1)


def read_parent(config: ModelConfig, stored: Weights) -> tuple[ModelConfig, Weights]:
    """With fresh weights for what the loop adds, which change nothing."""
    backbone = config.backbone.model_copy(update={"tied": is_tied(stored, config.backbone.tied)})
    config = config.model_copy(update={"backbone": backbone})
    weights, others = text_weights(backbone, stored)
    if config.vision:
        weights = {**weights, **vision_weights(config.vision, others)}
    else:
        refuse_unused(others)
    fresh = fresh_weights(config, mean_depth=1, seed=0, device=torch.device("cpu"))
    return config, {**weights, **{name: each for name, each in fresh.items() if is_added(name)}}
