"""Parents: models in transformers' format that were trained without a loop, and get one here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hive_mega.checkpoint.parents.reading import refuse_unused, require
from hive_mega.checkpoint.parents.text import LANGUAGE_MODELS, is_tied, text_settings, text_weights
from hive_mega.config import ModelConfig
from hive_mega.model.fresh import fresh_weights
from hive_mega.model.retrofit import is_added
from hive_mega.model.weights import Weights

PARENTS = (*LANGUAGE_MODELS,)


def parent_config(folder: Path, settings: Mapping[str, Any]) -> ModelConfig:
    """From its JSON files alone."""
    require(settings, {"quantization_config": None, "auto_map": None})
    return ModelConfig(backbone=text_settings(settings, settings["model_type"]), vision=None, depth=1)


def read_parent(config: ModelConfig, stored: Weights) -> tuple[ModelConfig, Weights]:
    """With fresh weights for what the loop adds, which change nothing."""
    backbone = config.backbone.model_copy(update={"tied": is_tied(stored, config.backbone.tied)})
    config = config.model_copy(update={"backbone": backbone})
    weights, others = text_weights(backbone, stored)
    refuse_unused(others)
    fresh = fresh_weights(config, mean_depth=1, seed=0, device=torch.device("cpu"))
    return config, {**weights, **{name: each for name, each in fresh.items() if is_added(name)}}
