"""One typed configuration, which any other package may import."""

from hive_mega.config.base import Settings
from hive_mega.config.data import DataConfig
from hive_mega.config.depth import DepthConfig
from hive_mega.config.loading import (
    RECIPES,
    REQUIRED,
    STAGES,
    describe_differences,
    fields,
    flatten,
    load_config,
)
from hive_mega.config.model import PATCHES_PER_TOKEN_SIDE, BackboneConfig, ModelConfig, VisionConfig, cue_taps
from hive_mega.config.training import Config, Precision, Recompute, TrainConfig

__all__ = [
    "PATCHES_PER_TOKEN_SIDE",
    "RECIPES",
    "REQUIRED",
    "STAGES",
    "BackboneConfig",
    "Config",
    "DataConfig",
    "DepthConfig",
    "ModelConfig",
    "Precision",
    "Recompute",
    "Settings",
    "TrainConfig",
    "VisionConfig",
    "cue_taps",
    "describe_differences",
    "fields",
    "flatten",
    "load_config",
]
