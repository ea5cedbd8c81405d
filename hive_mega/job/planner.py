"""Planning needs no torch, so it is told what the backbone costs."""

from hive_mega.config import Config
from hive_mega.model.backbones import backbone_of
from hive_mega.planning.hardware import Hardware
from hive_mega.planning.layout import Layout
from hive_mega.planning.plan import Planner, create_planner


def planner_for(config: Config, layout: Layout, hardware: Hardware) -> Planner:
    return create_planner(config, backbone_of(config.model.backbone).cost, layout, hardware)
