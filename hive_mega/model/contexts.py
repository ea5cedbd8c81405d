"""A context tells a block where its tokens stand, and how its attention gets their keys."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

from hive_mega.kernels.attention import packed_attention


class Context(Protocol):
    @property
    def rotation(self) -> Tensor:
        """The tokens' rotary factors, from `Backbone.rotation`."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All four are (..., tokens, heads, head_dim). A group of neighbouring heads may share k and v."""


Contexts = Iterable[Context]  # One for each block in turn. They differ only if there is a cache.


@dataclass(frozen=True)
class DenseContext:
    """A batch of rows of one length."""

    rotation: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
        grouped = q.shape[-3] != k.shape[-3]
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped).transpose(-3, -2)


@dataclass(frozen=True)
class PackedContext:
    """Sequences end to end, with sequence i at bounds[i]:bounds[i + 1]."""

    rotation: Tensor
    bounds: Tensor
    longest: int

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return packed_attention(q, k, v, self.bounds, self.longest)
