"""Brings whole matrices from the ranks that hold their pieces to one rank each, and the results back.

A matrix is put together shard after shard, so its rows and columns are not in the model's order.
That is enough for a function that treats them all alike.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from more_itertools import flatten, map_reduce
from torch import Tensor

from hive_mega.model.matrices import stacked_rows
from hive_mega.model.traits import Traits
from hive_mega.parallel.shards import own_units, shard_of
from hive_mega.planning.layout import Layout, Place
from hive_mega.planning.muon import Matrix


class Run(NamedTuple):
    """Neighbouring elements of a matrix in one replica's piece of its weight."""

    ranks: tuple[int, ...]  # Within the stage. Several, where tensor-parallel ranks repeat the weight.
    start: int
    length: int

    def sender(self, owner: int) -> int:
        """One copy is enough: the one that has the owner's place among the tensor-parallel ranks."""
        return self.ranks[owner % len(self.ranks)]


class Scattered(NamedTuple):
    name: str  # Of its weight.
    matrix: Matrix
    widths: tuple[int, ...]  # Each shard's columns, if it is split by them.
    runs: list[Run]


def scattered_matrices(
    name: str, shape: tuple[int, ...], traits: Traits, layout: Layout
) -> Iterator[Scattered]:
    """Those in one weight."""
    split, tensor = traits.split, layout.tensor
    holders = [(rank,) for rank in range(tensor)] if split else [tuple(range(tensor))]
    shards = [shard_of(shape, split, ranks[0], tensor) for ranks in holders]
    bounds = [
        list(pairwise([0, *accumulate(stacked_rows(name, shape, traits, units))]))
        for units in ([own_units(split, rank, tensor) for rank in range(tensor)] if split else [None])
    ]
    widths = tuple(shard.shape[1] for shard in shards) if split and split.dim == 1 else shape[1:]
    for rows, spans in zip(stacked_rows(name, shape, traits, None), zip(*bounds, strict=True), strict=True):
        runs = []
        for tensor_ranks, shard, (first, last) in zip(holders, shards, spans, strict=True):
            for replica in range(layout.replicas):
                piece = shard.piece(replica, layout.replicas)
                start, stop = max(first * shard.shape[1], piece.start), min(last * shard.shape[1], piece.stop)
                if start < stop:
                    ranks = tuple(layout.rank(Place(0, replica, each)) for each in tensor_ranks)
                    runs.append(Run(ranks, start - piece.start, stop - start))
        if runs:
            yield Scattered(name, Matrix(rows, shape[1], len(holders[0])), widths, runs)


class Exchange:
    """One all-to-all each way. `shares` has the matrices that each rank of the group is to get."""

    def __init__(self, shares: Sequence[Sequence[Scattered]], group: dist.ProcessGroup) -> None:
        self._group, own = group, group.rank()
        # Matrices of one form are computed together, so they travel side by side.
        batches = [map_reduce(share, lambda each: (each.matrix.rows, each.widths)) for share in shares]
        self._batches = [
            (rows, widths, len(batch), sum(len(each.runs) for each in batch))
            for (rows, widths), batch in batches[own].items()
        ]
        routes = [
            (owner, each, run)
            for owner, by_form in enumerate(batches)
            for each in flatten(by_form.values())
            for run in each.runs
        ]

        held = [(owner, each, run) for owner, each, run in routes if own in run.ranks]
        sent = [(owner, each, run) for owner, each, run in held if run.sender(owner) == own]
        self.sent = [(each, run) for _, each, run in sent]
        self.returned = [(each, run) for _, each, run in held]

        owned = [run for owner, _, run in routes if owner == own]
        self._lengths = [run.length for run in owned]
        arriving = sorted((run.sender(own), index) for index, run in enumerate(owned))
        leaving = sorted((rank, index) for index, run in enumerate(owned) for rank in run.ranks)
        self._arriving, self._leaving = ([index for _, index in each] for each in (arriving, leaving))

        self._there = (
            self._totals((owner, run) for owner, _, run in sent),
            self._totals((rank, owned[index]) for rank, index in arriving),
        )
        self._back = (
            self._totals((rank, owned[index]) for rank, index in leaving),
            self._totals((owner, run) for owner, _, run in held),
        )

    def apply(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """From the runs in `sent`, end to end, to those in `returned`. `function` takes batches."""
        values = self._swap(values, *self._there)
        if self._batches:
            values = torch.cat(self._computed(function, values))
        return self._swap(values, *self._back)

    def _computed(self, function: Callable[[Tensor], Tensor], arrived: Tensor) -> list[Tensor]:
        """The results' runs, in the order in which they leave."""
        runs = dict(
            zip(self._arriving, arrived.split([self._lengths[i] for i in self._arriving]), strict=True)
        )
        results: list[Tensor] = []
        for rows, widths, count, run_count in self._batches:
            indices = range(len(results), len(results) + run_count)
            flat = torch.cat([runs[index] for index in indices]).view(count, -1)
            flat = _as_shards(function(_as_matrices(flat, rows, widths)), widths)
            results += flat.view(-1).split([self._lengths[index] for index in indices])
        return [results[index] for index in self._leaving]

    def _swap(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self._group.size() == 1:
            return values
        arrived = values.new_empty(sum(received))
        dist.all_to_all_single(arrived, values, received, sent, self._group)
        return arrived

    def _totals(self, runs: Iterable[tuple[int, Run]]) -> list[int]:
        """The elements for each rank."""
        totals = [0] * self._group.size()
        for rank, run in runs:
            totals[rank] += run.length
        return totals


def _as_matrices(flat: Tensor, rows: int, widths: tuple[int, ...]) -> Tensor:
    """From (matrices, elements), where each is its shards end to end."""
    parts = zip(flat.split([rows * width for width in widths], dim=1), widths, strict=True)
    shards = [part.unflatten(1, (rows, width)) for part, width in parts]
    return torch.cat(shards, dim=2) if len(shards) > 1 else shards[0]


def _as_shards(matrices: Tensor, widths: tuple[int, ...]) -> Tensor:
    shards = [shard.flatten(1) for shard in matrices.split(list(widths), dim=2)]
    return torch.cat(shards, dim=1) if len(shards) > 1 else shards[0]
