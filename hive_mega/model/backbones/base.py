"""What a family of language models must give for HIVE to loop it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from hive_mega.config import BackboneConfig
from hive_mega.config.anatomy import BackboneCost
from hive_mega.model.backbones.rotary import rotation_at
from hive_mega.model.weights import Weights


@dataclass(frozen=True)
class Backbone(ABC):
    """It makes the modules, and `HiveModel` holds them. So stored weights have one naming in all families."""

    config: BackboneConfig
    norms_state: ClassVar[bool]  # Whether the final norm runs before the coda too.
    starts_unlooped: ClassVar[bool]  # Whether a fresh adapter ignores the state.

    @abstractmethod
    def block(self) -> nn.Module:
        """Called with (x, context). Selective recomputation redoes its child `mlp`."""

    @abstractmethod
    def adapter(self) -> tuple[nn.Module, nn.Module]:
        """Its halves for the state and for the input, which add up. The second must be linear."""

    def identity_adapter(self) -> Weights:
        """Fresh weights with which the adapter passes e on, if those of `draw_weight` do not."""
        return {}

    def final_norm(self) -> nn.Module:
        return nn.RMSNorm(self.config.width, self.config.norm_eps)

    def rotation(self, positions: Tensor) -> Tensor:
        """What its blocks find in `Context.rotation`, with the positions' dimensions first."""
        return rotation_at(positions, self.config)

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

    @property
    def _weight_std(self) -> float:
        return math.sqrt(2 / (5 * self.config.width))
