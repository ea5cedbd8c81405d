"""The language models that HIVE can loop. Each family is one file."""

from hive_mega.config import BackboneConfig
from hive_mega.model.backbones.base import Backbone
from hive_mega.model.backbones.huginn import Huginn
from hive_mega.model.backbones.llama import Llama

FAMILIES: dict[str, type[Backbone]] = {"huginn": Huginn, "llama": Llama}


def backbone_of(config: BackboneConfig) -> Backbone:
    return FAMILIES[config.family](config)
