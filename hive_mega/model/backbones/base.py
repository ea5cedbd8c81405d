"""What a family of language models must give for HIVE to loop it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hive_mega.config import BackboneConfig, ModelConfig
from hive_mega.config.anatomy import BackboneCost
from hive_mega.model.weights import Weights


@dataclass(frozen=True)
class Backbone(ABC):
    """It makes the modules, and `HiveModel` holds them. So stored weights have one naming in all families."""

    config: BackboneConfig
    model_type: ClassVar[str]  # In the config.json of the family's own folders.
    norms_state: ClassVar[bool]  # Whether the final norm runs before the coda too.

    @abstractmethod
    def block(self) -> nn.Module:
        """Called with (x, context). Selective recomputation redoes its child `mlp`."""

    @abstractmethod
    def adapter(self) -> tuple[nn.Module, nn.Module]:
        """Its halves for the state and for the input, which add up. The second must be linear."""

    @abstractmethod
    def final_norm(self) -> nn.Module: ...

    @abstractmethod
    def rotation(self, positions: Tensor) -> Tensor:
        """What its blocks find in `Context.rotation`, with the positions' dimensions first."""

    @property
    @abstractmethod
    def embedding_scale(self) -> float: ...

    @property
    @abstractmethod
    def state_std(self) -> float:
        """Of s_0."""

    @property
    @abstractmethod
    def cost(self) -> BackboneCost: ...

    @abstractmethod
    def draw_weight(
        self, name: str, shape: tuple[int, ...], mean_depth: float, generator: torch.Generator
    ) -> Tensor:
        """For a fresh model."""

    @classmethod
    @abstractmethod
    def read_settings(cls, settings: Mapping[str, Any]) -> ModelConfig:
        """From the config.json of one of the family's own folders."""

    @abstractmethod
    def read_weights(self, stored: Weights) -> Weights:
        """From the names in such a folder to ours."""

    @abstractmethod
    def stored(self, weights: Weights, depth: int) -> tuple[dict[str, Any], Weights, Weights]:
        """The way back: settings, weights, and any fp32 tables that its code keeps beside them."""
