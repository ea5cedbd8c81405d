"""The connections between the stages of a pipeline: one group for each pair."""

import os
from collections.abc import Callable
from datetime import timedelta
from itertools import combinations
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.elastic.multiprocessing.redirects import redirect_stderr

from hive_mega.planning.hardware import LINK_SMS
from hive_mega.planning.layout import Layout


class Link(NamedTuple):
    peer: int
    group: dist.ProcessGroup

    def start(self, transfer: Callable[..., Any], tensor: Tensor) -> dist.Work:
        """`transfer` is isend or irecv. Outside a batch, NCCL would open another communicator for it."""
        [work] = dist.batch_isend_irecv([dist.P2POp(transfer, tensor, self.peer, self.group)])
        return work


def open_links(layout: Layout, rank: int, own_gpu: list[int] | None, timeout: timedelta) -> dict[int, Link]:
    """By the stage at the other end."""
    options = _leave_room_for(layout.stages - 1, timeout) if own_gpu and layout.stages > 1 else None
    pipelines = [layout.place(first_rank) for first_rank in range(layout.replicas * layout.tensor)]
    own, links = layout.place(rank), {}
    for stages in combinations(range(layout.stages), 2):
        pairs = [[layout.rank(place._replace(stage=stage)) for stage in stages] for place in pipelines]
        group, _ = dist.new_subgroups_by_enumeration(pairs, timeout, pg_options=options)
        if own.stage in stages:
            assert isinstance(group, dist.ProcessGroup)
            other = sum(stages) - own.stage
            links[other] = Link(layout.rank(own._replace(stage=other)), group)
            dist.barrier(group, device_ids=own_gpu)  # Or the first transfer would stall the host.
    return links


def _leave_room_for(links: int, timeout: timedelta) -> Any:
    """A transfer spins on SMs until its peer comes, and a product that counted on them takes twice as long.

    So links get few SMs, and products are told to do without these. Returns NCCL's options for a link.
    """
    with redirect_stderr(os.devnull):  # Each call announces that it is experimental. torch's range is pinned.
        torch._C._set_sm_carveout_experimental(links * LINK_SMS)
        torch.backends.cuda.preferred_blas_library("cublaslt")  # Plain cuBLAS would not be told.
    os.environ.setdefault("NVTE_EXT_MARGIN_SM", str(links * LINK_SMS))
    options = dist.ProcessGroupNCCL.Options()
    options.config.min_ctas = options.config.max_ctas = LINK_SMS
    options._timeout = timeout
    return options
