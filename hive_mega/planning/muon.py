"""Which of a stage's ranks orthogonalises which matrix under Muon, and in which round."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from hive_mega.config import Config
from hive_mega.config.anatomy import BackboneCost
from hive_mega.config.muon import NEWTON_SCHULZ_STEPS, STRIP_ROWS

ROUND_ELEMENTS = 2**27  # What a rank takes in one round, unless one matrix is larger. It bounds the buffers.
MOVING_FLOP = 6e4  # What an H100 computes while an element crosses the network, there and back.


class Matrix(NamedTuple):
    rows: int
    columns: int
    copies: int = 1  # The tensor-parallel ranks that repeat it. Each is sent the result.

    @property
    def elements(self) -> int:
        return self.rows * self.columns

    @property
    def returned(self) -> int:
        return self.elements * self.copies

    @property
    def flop(self) -> int:
        short, long = sorted((self.rows, self.columns))
        gram = sum(min(STRIP_ROWS, left) * left for left in range(short, 0, -STRIP_ROWS))
        return 2 * NEWTON_SCHULZ_STEPS * (gram * long + short**3 + short**2 * long)


def share_matrices(matrices: Sequence[Matrix], ranks: int) -> list[list[list[int]]]:
    """For each round and rank, indices into `matrices`. The dearest come first, so that rounds are even."""
    costs = [each.flop + MOVING_FLOP * each.returned for each in matrices]
    rounds: list[list[list[int]]] = []
    loads: list[tuple[float, int, int]] = []  # A heap of cost, rank and elements.
    for index in sorted(range(len(matrices)), key=lambda index: -costs[index]):
        size = matrices[index].returned
        if not rounds or (loads[0][2] and loads[0][2] + size > ROUND_ELEMENTS):
            rounds.append([[] for _ in range(ranks)])
            loads = [(0.0, rank, 0) for rank in range(ranks)]
        cost, rank, elements = loads[0]
        rounds[-1][rank].append(index)
        heapq.heapreplace(loads, (cost + costs[index], rank, elements + size))
    return rounds


def expected_matrices(
    config: Config, cost: BackboneCost, tensor: int, blocks: int, has_adapter: bool, sees: bool
) -> list[Matrix]:
    """A stage's, from the settings alone, and so without a rule's."""
    train, vision, width = config.train, config.model.vision, config.model.backbone.width
    matrices, mlp = [], config.model.backbone.mlp_width
    if train.trains_backbone:
        inward, outward = (cost.query_width, *[cost.key_width] * 2, mlp, mlp), (cost.query_width, mlp)
        side = train.lora_rank or width
        block = [Matrix(rows, side) for rows in inward] + [Matrix(side, columns) for columns in outward]
        if train.lora_rank:  # Each weight's other factor is whole.
            block += [Matrix(side, width, tensor), Matrix(width, side, tensor)] * 2
        halves = (cost.entry_elements, cost.drive_elements) if has_adapter else ()
        matrices += block * blocks + [Matrix(width, each // width, tensor) for each in halves if each]
    if sees:
        joined, hidden = vision.joined_width, vision.merger_hidden_width(width)
        merger = [(hidden, joined), (width, hidden)] if hidden else [(width, joined)]
        side, inner = vision.width, round(vision.mlp_ratio * vision.width)
        encoder = [*[(side, side)] * 4, (inner, side), (side, inner)] * vision.blocks * train.trains_encoder
        matrices += [Matrix(*shape, tensor) for shape in merger * (1 + len(vision.taps)) + encoder]
    return matrices
