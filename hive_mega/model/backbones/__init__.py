"""The language models that HIVE can loop. Each family is one file."""

from hive_mega.config import BackboneConfig
from hive_mega.model.backbones.base import Backbone
from hive_mega.model.backbones.huginn import Huginn

FAMILIES: dict[str, type[Backbone]] = {family.model_type: family for family in [Huginn]}


def backbone_of(config: BackboneConfig) -> Backbone:
    return Huginn(config)
