"""What modules declare about their weights, for those who train and shard them from outside.

A module may set `role`, and `decayed`, the names of its weights that decay. Both hold for all below
it. It is a `Splittable` if tensor parallelism divides it, and its `Projection` layers may run in FP8.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from more_itertools import always_iterable
from torch import Tensor, nn

from hive_mega.config import TrainConfig
from hive_mega.config.anatomy import Part, Role
from hive_mega.errors import UserError

ABSENT = -1  # Fills up a unit that has fewer entries than others.


class Split(NamedTuple):
    """`entries` lists those of `dim` as (sections, units, entries of a unit).

    A rank takes whole units, and the same ones of each section.
    """

    dim: int
    entries: Tensor
    multiple: int = 1  # Units go in groups of so many, if each rank then gets some.
    padded: bool = False  # Whether all ranks' shards must have one size.


@dataclass(frozen=True)
class Share:
    """A rank's units of a module's first split."""

    start: int
    stop: int
    ranks: int
    pool: Callable[[Tensor], Tensor]  # Gives each rank the sum of all ranks' tensors, with its gradient.


class Splittable(nn.Module):
    """It computes with any shards of its weights, and the results of all ranks add up to the whole."""

    in_split_order = False  # Whether it holds its weights in the order of `splits`, as in training.
    share: Share | None = None  # None where it is whole.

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


def declared_traits(root: nn.Module, prefix: str, part: Part) -> Iterator[tuple[str, Traits]]:
    modules = dict(root.named_modules(prefix=prefix))
    weights, splits, decays = dict(root.named_parameters(prefix)), dict[str, Split](), dict[str, bool]()
    for path, module in modules.items():
        if isinstance(module, Splittable):
            splits |= {f"{path}.{name}": split for name, split in module.splits().items()}
        if (decayed := getattr(module, "decayed", None)) is not None:
            decays |= {name: False for name, _ in module.named_parameters(path)}
            decays |= {f"{path}.{name}": True for name in always_iterable(decayed)}
    for name in (splits.keys() | decays.keys()) - weights.keys():
        raise UserError(f"{name} is declared in `splits` or `decayed`, and is no parameter")
    for name, weight in weights.items():
        words = name.split(".")
        owners = (modules[".".join(words[:end])] for end in range(len(words) - 1, 0, -1))
        role: Any = next((owner.role for owner in owners if hasattr(owner, "role")), "backbone")
        block = int(words[1]) if isinstance(root, nn.ModuleList) else None
        decay = decays.get(name, weight.ndim > 1 and words[-1] == "weight")
        yield name, Traits(part, block, role, not weight.requires_grad, decay, splits.get(name))


def use_split_order(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Splittable):
            module.in_split_order = True
