"""LoRA, applied to any backbone from outside: which weights get factors, how they start, and their merging.

The factors of `NAME.weight` are `NAME.lora.a` and `NAME.lora.b`. Only training and checkpoints have them.
"""

import zlib
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from hive_mega.config.anatomy import Part
from hive_mega.kernels.linear import Projection
from hive_mega.kernels.lora import Factors, merge
from hive_mega.model.hive import HiveModel
from hive_mega.model.traits import Traits
from hive_mega.model.weights import WHOLE, LazyTensor, Weights
from hive_mega.seeds import Stream, derive_seed

FACTORS = (".lora.a", ".lora.b")
SHARED_DIMS = (1, 0)  # The dimension that each has in common with its matrix.
ADAPTED: tuple[Part, ...] = ("prelude", "core", "coda")
IN_FULL: tuple[Part, ...] = ("vision", "drive", "entry", "rule")


def add_factors(model: HiveModel, rank: int, scale: float) -> dict[str, Traits]:
    """To each `Projection` of the blocks. Returns all weights' traits, with the backbone's own frozen."""
    traits = {
        name: each if each.part in IN_FULL else each._replace(frozen=True)
        for name, each in model.traits().items()
    }
    for path, layer in list(model.named_modules()):
        if type(layer) is Projection and (matrix := traits[f"{path}.weight"]).part in ADAPTED:
            layer.lora = Factors(layer.weight, rank, scale)
            for factor, dim in zip(FACTORS, SHARED_DIMS, strict=True):
                split = matrix.split if matrix.split and matrix.split.dim == dim else None
                traits[path + factor] = matrix._replace(frozen=False, split=split)
    model.prelude.register_forward_pre_hook(_ask_for_gradient)
    return traits


def matrix_of(name: str) -> str | None:
    """The weight that this one is a factor of, if it is one."""
    return f"{name.rpartition('.lora.')[0]}.weight" if name.endswith(FACTORS) else None


def fresh_factors(shapes: Mapping[str, tuple[int, ...]], seed: int) -> Weights:
    """Those among `shapes`. `a` is drawn as a linear layer is, and `b` is zero, so they add nothing yet."""

    def draw(name: str, rows: slice) -> Tensor:
        values, bound = torch.zeros(shapes[name]), shapes[name][1] ** -0.5
        if name.endswith(FACTORS[0]):
            own_seed = derive_seed(seed, Stream.WEIGHTS, zlib.crc32(name.encode()))
            values.uniform_(-bound, bound, generator=torch.Generator().manual_seed(own_seed))
        return values[rows]

    return {name: LazyTensor(shape, partial(draw, name)) for name, shape in shapes.items() if matrix_of(name)}


def merged(weights: Weights, scale: float) -> Weights:
    """The plain model's weights: each matrix with its factors in it, and no factor."""

    def read(name: str, rows: slice) -> Tensor:
        a, b = (weights[name.removesuffix(".weight") + factor] for factor in FACTORS)
        return merge(weights[name].read(rows), a.read(WHOLE), b.read(rows), scale)

    plain = {name: weight for name, weight in weights.items() if not matrix_of(name)}
    adapted = filter(None, map(matrix_of, weights))
    return plain | {name: LazyTensor(weights[name].shape, partial(read, name)) for name in adapted}


def _ask_for_gradient(_prelude: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """A frozen embedding does not, so a micro-batch without images would compile graphs of its own."""
    inputs[0].requires_grad_(torch.is_grad_enabled())
