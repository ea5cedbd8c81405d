"""One typed configuration, which any other package may import."""
# ruff: noqa: F401

from hive_mega.config.base import Settings
from hive_mega.config.data import MAX_TILES, DataConfig
from hive_mega.config.depth import MAX_DEPTH, PAPER_DEPTH, Depth, DepthConfig
from hive_mega.config.loading import (
    LENGTHS,
    ORIGINS,
    REQUIRED,
    Request,
    checked_settings,
    config_from,
    describe_differences,
    fields,
    flatten,
    load_config,
    settings_of,
)
from hive_mega.config.model import BackboneConfig, ModelConfig, VisionConfig, cue_taps, spread_taps
from hive_mega.config.reading import read_settings_file
from hive_mega.config.recipe import RECIPES, STAGES
from hive_mega.config.training import FP8_ALIGNMENT, Config, Precision, Recompute, TrainConfig
