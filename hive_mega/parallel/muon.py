"""Muon on a stage's ranks. Momentum and weights stay in their pieces, and each update is made whole."""

from collections.abc import Mapping

import torch
from more_itertools import map_reduce
from torch import Tensor

from hive_mega.config import TrainConfig
from hive_mega.config.muon import MOMENTUM, UPDATE_RMS
from hive_mega.kernels.newton_schulz import orthogonalised
from hive_mega.model.traits import Traits
from hive_mega.parallel.exchange import Exchange, Run, Scattered, scattered_matrices
from hive_mega.parallel.topology import Topology
from hive_mega.parallel.zero import Zero3
from hive_mega.planning.muon import share_matrices


class Muon:
    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        traits: Mapping[str, Traits],
        config: TrainConfig,
        zero: Zero3,
        topology: Topology,
        dtype: torch.dtype,
    ) -> None:
        """`shapes` are those of the stage's weights that it steps. It moves and iterates in `dtype`."""
        self._groups, self._device, self._dtype = zero.muon_groups, topology.device, dtype
        scattered = [
            each
            for name, shape in shapes.items()
            for each in scattered_matrices(name, shape, traits[name], topology.layout)
        ]
        factors = {name: config.lr_factor(traits[name].part) for name in shapes}
        group = topology.open_stage_group()
        self._rounds = [
            _Round(
                Exchange([[scattered[i] for i in share] for share in shares], group),
                zero,
                factors,
            )
            for shares in share_matrices([each.matrix for each in scattered], group.size())
        ]

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """From the clipped gradients, which it overwrites."""
        for group in self._groups:
            group.momentum.lerp_(group.gradient, 1 - MOMENTUM)
            group.gradient.lerp_(group.momentum, MOMENTUM)  # Nesterov's look ahead.
            if group.decay:
                group.weights.mul_(1 - lr * group.decay)
        for each in self._rounds:
            each.step(lr, self._device, self._dtype)


class _Round:
    """Its views are made once, since the GPU has nothing else to do while the host prepares the update."""

    def __init__(self, exchange: Exchange, zero: Zero3, lr_factors: Mapping[str, float]) -> None:
        def scale(scattered: Scattered) -> float:
            """An orthogonal matrix's root mean square is its larger side to the power of -1/2."""
            matrix = scattered.matrix
            return lr_factors[scattered.name] * UPDATE_RMS * max(matrix.rows, matrix.columns) ** 0.5

        def view(piece: Tensor, run: Run) -> Tensor:
            return piece.narrow(0, run.start, run.length)

        self._exchange, returned = exchange, exchange.returned
        self._directions = [view(zero.gradient_piece(each.name), run) for each, run in exchange.sent]
        self._weights = [view(zero.state_piece(each.name, "weights"), run) for each, run in returned]
        self._lengths = [run.length for _, run in returned]
        self._by_scale = map_reduce(range(len(returned)), lambda index: scale(returned[index][0]))

    def step(self, lr: float, device: torch.device, dtype: torch.dtype) -> None:
        values = self._exchange.apply(
            orthogonalised, torch.cat(self._directions or [torch.empty(0, device=device)]).to(device, dtype)
        )
        if self._weights:  # They are on the host if the optimizer is offloaded.
            updates = values.to(self._weights[0]).split(self._lengths)
            for scale, indices in self._by_scale.items():
                weights = [self._weights[index] for index in indices]
                torch._foreach_add_(weights, [updates[index] for index in indices], alpha=-lr * scale)
