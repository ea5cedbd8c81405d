"""How ranks are arranged: tensor-parallel ranks are neighbours, then replicas, then pipeline stages."""

import heapq
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from hive_mega.config import FP8_ALIGNMENT, BackboneConfig
from hive_mega.errors import UserError
from hive_mega.planning.placement import split_evenly

LITERAL_STAGES = 3


class Place(NamedTuple):
    stage: int
    replica: int
    tensor_rank: int


@dataclass(frozen=True)
class Layout:
    replicas: int = 1
    tensor: int = 1
    stages: int = 1

    @property
    def ranks(self) -> int:
        return self.replicas * self.tensor * self.stages

    def rank(self, place: Place) -> int:
        return (place.stage * self.replicas + place.replica) * self.tensor + place.tensor_rank

    def place(self, rank: int) -> Place:
        return Place(
            rank // self.tensor // self.replicas, rank // self.tensor % self.replicas, rank % self.tensor
        )

    def __str__(self) -> str:
        return f"DP{self.replicas} x TP{self.tensor} x PP{self.stages}"


def possible_layouts(ranks: int, backbone: BackboneConfig, literal: bool = False) -> list[Layout]:
    stage_counts = [LITERAL_STAGES] if literal else range(1, backbone.core_blocks + 1)
    return [
        Layout(ranks // (tensor * stages), tensor, stages)
        for tensor, stages in product(range(1, backbone.heads + 1), stage_counts)
        if ranks % (tensor * stages) == 0
    ]


def choose_layout(ranks: int, tensor: int, stages: int, backbone: BackboneConfig, literal: bool) -> Layout:
    possible = possible_layouts(ranks, backbone, literal)
    for layout in possible:
        if (layout.tensor, layout.stages) == (tensor, stages):
            return layout
    if tensor > backbone.heads:
        reason = f"the model has only {backbone.heads} heads"
    elif literal and stages != LITERAL_STAGES:
        reason = f"parallel.placement=literal has {LITERAL_STAGES} stages"
    elif not literal and stages > backbone.core_blocks:
        reason = f"the core has only {backbone.core_blocks} blocks"
    else:
        reason = f"the number of ranks, {ranks}, is not a multiple of {tensor * stages}"
    nearest = heapq.nsmallest(3, possible, lambda each: abs(each.tensor - tensor) + abs(each.stages - stages))
    advice = "; ".join(
        f"parallel.tensor={layout.tensor} parallel.pipeline={layout.stages}" for layout in nearest
    )
    raise UserError(
        f"parallel.tensor={tensor} parallel.pipeline={stages} is impossible: {reason}."
        + (f" Nearest possible: {advice}" if advice else "")
    )


def check_fp8_shapes(backbone: BackboneConfig, tensor: int) -> None:
    widths = {"model.backbone.width": backbone.width, "model.backbone.mlp_width": backbone.mlp_width}
    for heads in split_evenly(backbone.heads, tensor):
        widths[f"the width of a rank's {len(heads)} heads"] = len(heads) * backbone.head_dim
    if backbone.kv_heads != backbone.heads:
        widths["the width of a key head with its values"] = 2 * backbone.head_dim
    for name, width in widths.items():
        if width % FP8_ALIGNMENT:
            raise UserError(
                f"FP8 needs multiples of {FP8_ALIGNMENT}, but {name} is {width}; use precision=bf16"
            )
