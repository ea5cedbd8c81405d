"""Which pipeline stage runs which part of the model."""

from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

from hive_mega.config import BackboneConfig
from hive_mega.config.anatomy import Part
from hive_mega.planning.cost import CostModel


def split_evenly(count: int, parts: int) -> list[range]:
    """Consecutive ranges whose sizes differ by at most one, the larger ones last."""
    return [
        range(start, stop) for start, stop in pairwise(count * part // parts for part in range(parts + 1))
    ]


class StageBlocks(NamedTuple):
    stage: int
    blocks: range


@dataclass(frozen=True)
class Placement:
    stages: int
    vision: int
    prelude: int  # With the embedding.
    core: tuple[StageBlocks, ...]  # The ring. Its first stage has the adapter, and its last any rule.
    # The final norm runs before the first and after the last, which has the head.
    coda: tuple[StageBlocks, ...]
    tied: bool  # Whether that head is the embedding.

    def stages_of(self, part: Part, block: int | None = None) -> set[int]:
        if part in ("core", "coda"):
            return {span.stage for span in getattr(self, part) if block in span.blocks}
        return {
            "vision": {self.vision},
            "vocabulary": {self.prelude, self.coda[-1].stage if self.tied else self.prelude},
            "head": {self.coda[-1].stage},
            "prelude": {self.prelude},
            "drive": {self.core[0].stage},
            "entry": {self.core[0].stage},
            "rule": {self.core[-1].stage},
            "norm": {self.coda[0].stage, self.coda[-1].stage},
        }[part]


def literal_placement(backbone: BackboneConfig) -> Placement:
    """Vision and prelude | core | coda. The core's stage does nine tenths of the work."""
    core, coda = StageBlocks(1, range(backbone.core_blocks)), StageBlocks(2, range(backbone.coda_blocks))
    return Placement(3, vision=0, prelude=0, core=(core,), coda=(coda,), tied=backbone.tied)


def ring_placement(cost: CostModel, stages: int, mean_depth: float, tokens: int, tiles: int) -> Placement:
    """The core spread over all stages, and the rest placed by what it costs for a typical sample."""
    backbone = cost.backbone
    core = tuple(StageBlocks(*each) for each in enumerate(split_evenly(backbone.core_blocks, stages)))
    block, both_ways = cost.block(tokens, tokens**2), 1 + cost.backward
    passes = mean_depth + cost.backward * min(mean_depth, cost.grad_window)
    vision = tiles * (cost.encoder_per_tile * (1 + cost.encoder_backward) + cost.merger_per_tile * 7)

    def loads(*parts: tuple[int, float]) -> list[float]:
        return [sum(load for stage, load in parts if stage == each) for each in range(stages)]

    def rating(placement: Placement) -> tuple[float, list[float]]:
        before = (placement.vision, vision), (placement.prelude, both_ways * backbone.prelude_blocks * block)
        loop = (
            (0, passes * cost.entry(tokens)),
            *((stage, passes * len(blocks) * block) for stage, blocks in core),
        )
        head = (placement.coda[-1].stage, both_ways * cost.head(tokens // 3))
        after = head, *((stage, both_ways * len(blocks) * block) for stage, blocks in placement.coda)
        # Micro-batches reach the same part at about the same time, so each part must be even in itself.
        return max(loads(*before)) + max(loads(*after)), sorted(loads(*before, *loop, *after), reverse=True)

    halves = split_evenly(backbone.coda_blocks, max(1, min(stages, 2, backbone.coda_blocks)))
    options = (
        Placement(
            stages, vision_at, prelude_at, core, tuple(map(StageBlocks, coda_at, halves)), backbone.tied
        )
        for vision_at, prelude_at, *coda_at in product(range(stages), repeat=2 + len(halves))
    )
    return min(options, key=rating)
