"""Weights that travel between the replicas in one collective."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

import deepspeed.comm
import torch
import torch.distributed as dist
from torch import Tensor

from hive_mega.kernels.main_grad import MainGrad
from hive_mega.model.traits import Traits

ALONE_ELEMENTS = 2**24  # From this size on, a collective of its own costs less than a copy into a shared one.


def share_collectives(elements: Mapping[str, int], traits: Mapping[str, Traits]) -> Iterator[list[str]]:
    """Runs of neighbouring small weights of one part of the model, and each large weight alone."""
    for _, names in groupby(
        elements, lambda name: name if elements[name] >= ALONE_ELEMENTS else traits[name].part
    ):
        yield list(names)


@dataclass
class Bucket:
    """Whole weights and gradients are (replicas, piece), and a partition is one row of each, end to end."""

    group: dist.ProcessGroup
    weights: list[Tensor]
    gradients: list[tuple[MainGrad, Tensor]]  # With the padded tensor that holds its total.
    weight_partition: Tensor
    gradient_partition: Tensor  # On the host if the optimizer is.
    _gathering: tuple[dist.Work, Tensor] | None = None
    _reducing: tuple[dist.Work | None, Tensor] | None = None

    def start_gather(self) -> None:
        if self.group.size() > 1:  # Otherwise the partition is the weights.
            partition = self.weight_partition
            joined = (
                self.weights[0] if self._is_alone else partition.new_empty(self.group.size(), len(partition))
            )
            work = deepspeed.comm.all_gather_into_tensor(
                joined.view(-1), partition, self.group, async_op=True
            )
            self._gathering = work, joined

    def finish_gather(self) -> None:
        if self._gathering:
            (work, joined), self._gathering = self._gathering, None
            work.wait()
            if not self._is_alone:
                torch.split_with_sizes_copy(
                    joined, [each.shape[1] for each in self.weights], 1, out=self.weights
                )

    def start_reduction(self) -> None:
        """A weight that got no gradient sends zeros: all ranks reduce the same list, and it still decays."""
        for gradient, _ in self.gradients:
            gradient.finish()
        totals = [padded for _, padded in self.gradients]
        joined = totals[0] if self._is_alone else torch.cat(totals, dim=1)
        own, work = joined[self.group.rank()], None
        if self.group.size() > 1:
            work = deepspeed.comm.reduce_scatter_tensor(own, joined.view(-1), group=self.group, async_op=True)
        self._reducing = work, own

    def finish_reduction(self) -> None:
        assert self._reducing is not None
        (work, own), self._reducing = self._reducing, None
        if work:
            work.wait()
        self.gradient_partition.copy_(own)

    @property
    def _is_alone(self) -> bool:
        return len(self.weights) == 1
