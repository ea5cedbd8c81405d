"""This rank's device and process groups, under the deepspeed launcher, torchrun, srun or plain python."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import combinations
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from hive_mega.errors import UserError
from hive_mega.kernels.host import keep_freed_memory, use_threads
from hive_mega.parallel.launcher import Launch
from hive_mega.schedule.hardware import LINK_SMS
from hive_mega.schedule.layout import Layout, Place


@dataclass(frozen=True)
class Topology:
    launch: Launch
    layout: Layout
    device: torch.device
    replica_group: dist.ProcessGroup
    tensor_group: dist.ProcessGroup
    links: dict[int, dist.ProcessGroup]  # To each other stage of this rank's pipeline.
    host_group: dist.ProcessGroup  # All ranks over gloo, for agreeing on things.
    timeout: timedelta

    @property
    def place(self) -> Place:
        return self.layout.place(self.launch.rank)

    @property
    def is_main(self) -> bool:
        return self.launch.rank == 0

    def link(self, stage: int) -> tuple[int, dist.ProcessGroup]:
        """The rank of this rank's pipeline that runs `stage`, and the group of the two."""
        return self.layout.rank(self.place._replace(stage=stage)), self.links[stage]

    def collect(self, value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
        """Every rank's value."""
        values = [None] * self.launch.ranks
        dist.all_gather_object(values, value, group=group or self.host_group)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raises it."""
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts, group=self.host_group)
        return counts.bool().tolist()

    @contextmanager
    def together(self) -> Iterator[None]:
        """A user error on any rank inside the block is raised on all of them."""
        failure = None
        try:
            yield
        except UserError as error:
            failure = error
        for error_of_a_rank in self.collect(failure):
            if error_of_a_rank:
                raise error_of_a_rank

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def new_host_group(timeout: timedelta) -> dist.ProcessGroup:
    group = dist.new_group(backend="gloo", timeout=timeout)
    assert isinstance(group, dist.ProcessGroup)
    return group


def local_device(launch: Launch) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if launch.local_rank >= torch.cuda.device_count():
        raise UserError(
            f"{launch.local_ranks} ranks were started on a node that shows {torch.cuda.device_count()} GPUs"
        )
    return torch.device("cuda", launch.local_rank)


@contextmanager
def connect(launch: Launch, layout: Layout, timeout: timedelta = timedelta(minutes=30)) -> Iterator[Topology]:
    launch.export()
    device = local_device(launch)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()
        share = max(1, len(os.sched_getaffinity(0)) // launch.local_ranks)
        use_threads(torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else share)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.HashStore() if launch.ranks == 1 else None,  # One process needs no port.
        rank=launch.rank,
        world_size=launch.ranks,
        timeout=timeout,
    )
    # Left to a barrier that names no GPU, NCCL would guess one. init's own `device_id` would serialise the ring.
    own_gpu = [device.index] if device.type == "cuda" else None
    dist.barrier(device_ids=own_gpu)
    parallel_state.initialize_model_parallel(
        layout.tensor,
        layout.stages,
        order="tp-cp-ep-dp-pp",
        distributed_timeout_minutes=timeout / timedelta(minutes=1),
        create_gloo_process_groups=False,
    )
    yield Topology(
        launch,
        layout,
        device,
        replica_group=parallel_state.get_data_parallel_group(),
        tensor_group=parallel_state.get_tensor_model_parallel_group(),
        links=_create_links(layout, launch.rank, device, timeout),
        host_group=new_host_group(timeout),
        timeout=timeout,
    )
    # Not after an error: the other ranks may never come.
    dist.barrier(device_ids=own_gpu)
    dist.destroy_process_group()


def _create_links(
    layout: Layout, rank: int, device: torch.device, timeout: timedelta
) -> dict[int, dist.ProcessGroup]:
    options = (
        _leave_room_for_links(layout.stages - 1) if device.type == "cuda" and layout.stages > 1 else None
    )
    pipelines = [layout.place(first_rank) for first_rank in range(layout.replicas * layout.tensor)]
    own_stage, links = layout.place(rank).stage, {}
    for stages in combinations(range(layout.stages), 2):
        pairs = [[layout.rank(place._replace(stage=stage)) for stage in stages] for place in pipelines]
        group, _ = dist.new_subgroups_by_enumeration(pairs, timeout, pg_options=options)
        if own_stage in stages:
            links[sum(stages) - own_stage] = group
    return links


def _leave_room_for_links(count: int) -> Any:
    """A transfer spins on SMs until its peer comes, and a product that counted on them takes twice as long.

    So links get few SMs, and products are told to do without these. Returns NCCL's options for a link.
    """
    torch._C._set_sm_carveout_experimental(count * LINK_SMS)
    torch.backends.cuda.preferred_blas_library("cublaslt")  # Plain cuBLAS is not told.
    os.environ.setdefault("NVTE_EXT_MARGIN_SM", str(count * LINK_SMS))
    options = dist.ProcessGroupNCCL.Options()
    options.config.min_ctas = options.config.max_ctas = LINK_SMS
    return options
