"""What modules declare about their weights, for those who train and shard them from outside.

A module may set `role`, which holds for all below it, and `decayed`, the names of its own weights that
decay. It is a `Splittable` if tensor parallelism divides it, and its `Projection` layers may run in FP8.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from hive_mega.config import TrainConfig
from hive_mega.config.anatomy import Part, Role


class Split(NamedTuple):
    """`entries` lists those of `dim` as (sections, units, entries of a unit).

    A rank takes whole units, and the same ones of each section.
    """

    dim: int
    entries: Tensor
    multiple: int = 1  # Units go in groups of so many, if each rank then gets some.
    padded: bool = False  # Whether all ranks' shards must have one size.


class Splittable(nn.Module):
    """It computes with any shards of its weights, and the results of all ranks add up to the whole."""

    in_split_order = False  # Whether it holds its weights in the order of `splits`, as in training.

    def splits(self) -> dict[str, Split]:
        """By the names of its weights."""
        raise NotImplementedError


class Traits(NamedTuple):
    part: Part
    block: int | None
    role: Role
    frozen: bool
    decays: bool
    split: Split | None

    def trains(self, train: TrainConfig) -> bool:
        return not self.frozen and train.trains(self.role)


def declared_traits(
    module: nn.Module,
    prefix: str,
    part: Part,
    block: int | None = None,
    role: Role = "backbone",
    splits: dict[str, Split] | None = None,
) -> Iterator[tuple[str, Traits]]:
    role, splits = getattr(module, "role", role), splits or {}
    if isinstance(module, Splittable):
        splits = {f"{prefix}.{name}": split for name, split in module.splits().items()}
    for own, weight in module.named_parameters(recurse=False):
        name, decayed = f"{prefix}.{own}", getattr(module, "decayed", ["weight"] * (weight.ndim > 1))
        yield name, Traits(part, block, role, not weight.requires_grad, own in decayed, splits.get(name))
    for index, (name, child) in enumerate(module.named_children()):
        place = index if block is None and isinstance(module, nn.ModuleList) else block
        yield from declared_traits(child, f"{prefix}.{name}", part, place, role, splits)


def use_split_order(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Splittable):
            module.in_split_order = True
