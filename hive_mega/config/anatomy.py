"""The model as the planner and the ranks see it. They know its parts and costs, and no weight's name."""

from typing import Literal, NamedTuple

# `drive` and `entry` are the adapter's halves, for the input and for the state.
Part = Literal["vision", "vocabulary", "prelude", "drive", "entry", "core", "rule", "coda", "norm"]
Role = Literal["encoder", "connector", "backbone"]  # What `train.parts` chooses among.


class BackboneCost(NamedTuple):
    """What a backbone's arithmetic and memory follow from, besides its settings."""

    block_elements: int  # Of one block's matrices.
    adapter_elements: int  # Of each half of the adapter.
    query_width: int  # Of all heads together.
    key_width: int
    norms: int  # In a block. Each keeps its input for the backward pass.
