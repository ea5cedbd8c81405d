"""An export's config.json. It imports little, since every user of AutoConfig loads it."""

from types import ModuleType
from typing import Any

from transformers.configuration_utils import PretrainedConfig

from hive_mega.errors import UserError


class HiveConfig(PretrainedConfig):
    model_type = "hive"

    @property
    def depth(self) -> int:
        """The default of `forward` and `generate`. It is stored where all of hive-mega reads it."""
        from hive_mega.config import PAPER_DEPTH

        return self.hive.get("depth", PAPER_DEPTH)

    @depth.setter
    def depth(self, depth: int) -> None:
        from hive_mega.generate.decoding import Decoding

        if checked := Decoding.checked(depth=depth).depth:
            self.hive["depth"] = checked

    @property
    def vocab_size(self) -> int:
        return self.hive["backbone"]["vocab_size"]

    @vocab_size.setter
    def vocab_size(self, size: int) -> None:
        if size != self.vocab_size:
            raise UserError(f"vocab_size={size}: the model's vocabulary stays at {self.vocab_size}")

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # Each Auto class reads the configuration before it looks for its own class.
        from hive_mega.integrations.transformers.classes import register_model

        register_model()
        # Only those under "hive" count, as for every other reader.
        stored = {name: value for name, value in config_dict.items() if name not in ("depth", "vocab_size")}
        return super().from_dict(stored, **kwargs)


def register(configuration_auto: ModuleType) -> None:
    configuration_auto.AutoConfig.register(HiveConfig.model_type, HiveConfig, exist_ok=True)
