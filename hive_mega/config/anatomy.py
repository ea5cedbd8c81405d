"""The model as the planner and the ranks see it. They know its parts and costs, and no weight's name."""

from typing import Literal, NamedTuple

# `drive` and `entry` are the adapter's halves, for the input and for the state. A tied head is `vocabulary`.
Part = Literal["vision", "vocabulary", "prelude", "drive", "entry", "core", "rule", "coda", "norm", "head"]
Role = Literal["encoder", "connector", "backbone"]  # What `train.parts` chooses among.


class BackboneCost(NamedTuple):
    """What a backbone's arithmetic and memory follow from, besides its settings."""

    block_elements: int  # Of one block's matrices.
    entry_elements: int  # Of the adapter's half for the state,
    drive_elements: int  # and of that for the input.
    query_width: int  # Of all heads together.
    key_width: int
    norms: float  # In a block, in widths. Each keeps its input for the backward pass.
