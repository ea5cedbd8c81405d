"""An export's config.json. It imports little, since every user of AutoConfig loads it."""

from types import ModuleType
from typing import Any

from transformers.configuration_utils import PretrainedConfig


class HiveConfig(PretrainedConfig):
    model_type = "hive"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # Each Auto class reads the configuration before it looks for its own class.
        from hive_mega.integrations.transformers.classes import register_model

        register_model()
        return super().from_dict(config_dict, **kwargs)


def register(configuration_auto: ModuleType) -> None:
    configuration_auto.AutoConfig.register(HiveConfig.model_type, HiveConfig, exist_ok=True)
