"""Weights by name, read on demand and by rows, so that a rank touches only what it keeps."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from hive_mega.errors import UserError

WHOLE = slice(None)
KINDS = ("weights", "exp_avg", "exp_avg_sq")  # What training keeps of each: its value, and Adam's moments.


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    read: Callable[[slice], Tensor]  # Takes a slice of the first dimension.

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.__getitem__)


Weights = Mapping[str, LazyTensor]


def open_safetensors(files: Iterable[Path]) -> dict[str, LazyTensor]:
    def read(file: Path, name: str, rows: slice) -> Tensor:
        with safe_open(file, "pt") as tensors:
            return tensors.get_slice(name)[rows]

    weights = {}
    for file in files:
        try:
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    shape = tuple(tensors.get_slice(name).get_shape())
                    weights[name] = LazyTensor(shape, partial(read, file, name))
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {file}: {error}") from None
    return weights


def shapes_of(weights: Mapping[str, LazyTensor | Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in weights.items()}


def renamed(weights: Weights, prefixes: Mapping[str, str]) -> dict[str, LazyTensor]:
    """Those that have one of the prefixes, with its replacement."""
    return {
        new + name.removeprefix(old): tensor
        for name, tensor in weights.items()
        for old, new in prefixes.items()
        if name.startswith(old)
    }


def check_weights(weights: Weights, model: nn.Module, prefix: str = "") -> None:
    for name, parameter in model.named_parameters(prefix):
        if name not in weights:
            raise UserError(f"the pretrained weights lack {name}; is their download complete?")
        if weights[name].shape != parameter.shape:
            raise UserError(
                f"the pretrained {name} has shape {weights[name].shape}, not {tuple(parameter.shape)}"
            )


def truncated_normal(
    shape: tuple[int, ...], std: float, device: torch.device, generator: torch.Generator | None
) -> Tensor:
    """Normal, cut at 3 std. By the inverse distribution function, so a GPU never waits for the host."""
    mass = math.erf(3 / math.sqrt(2))
    values = torch.empty(shape, device=device, dtype=torch.float32)
    return values.uniform_(-mass, mass, generator=generator).erfinv_().mul_(std * math.sqrt(2))


def concatenated(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Along the rows."""
    starts = [0, *accumulate(part.shape[0] for part in parts)]

    def read(rows: slice) -> Tensor:
        first, last, _ = rows.indices(starts[-1])
        return torch.cat(
            [
                part.read(slice(max(first, start) - start, min(last, end) - start))
                for part, (start, end) in zip(parts, pairwise(starts), strict=True)
                if first < end and start < last
            ]
        )

    return LazyTensor((starts[-1], *parts[0].shape[1:]), read)
