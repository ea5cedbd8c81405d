"""This rank's device and process groups, under the deepspeed launcher, torchrun, srun or plain python."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import combinations
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.utils import groups as deepspeed_groups
from more_itertools import map_reduce
from torch import Tensor
from torch.distributed.elastic.multiprocessing.redirects import redirect_stderr

from hive_mega.cluster.launcher import Launch
from hive_mega.errors import UserError
from hive_mega.kernels.host import tuned_for_training
from hive_mega.planning.hardware import LINK_SMS
from hive_mega.planning.layout import Layout, Place


class Link(NamedTuple):  # Each pair of stages has a group of its own.
    peer: int
    group: dist.ProcessGroup

    def start(self, transfer: Callable[..., Any], tensor: Tensor) -> dist.Work:
        """`transfer` is isend or irecv. Outside a batch, NCCL would open another communicator for it."""
        [work] = dist.batch_isend_irecv([dist.P2POp(transfer, tensor, self.peer, self.group)])
        return work


@dataclass(frozen=True)
class Topology:
    launch: Launch
    layout: Layout
    device: torch.device
    replica_group: dist.ProcessGroup
    tensor_group: dist.ProcessGroup | None  # None without tensor parallelism.
    links: dict[int, Link]  # To each other stage of this rank's pipeline.
    host_group: dist.ProcessGroup  # All ranks over gloo, for agreeing on things.
    timeout: timedelta
    at_end: ExitStack  # Runs when the ranks part, also after an error.

    @property
    def place(self) -> Place:
        return self.layout.place(self.launch.rank)

    @property
    def is_main(self) -> bool:
        return self.launch.rank == 0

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

    def open_stage_group(self) -> dist.ProcessGroup:
        """The replicas and tensor-parallel ranks of this stage. All ranks must ask for it at once."""
        if self.layout.tensor == 1:
            return self.replica_group
        return _group_along(self.layout, self.timeout, "replica", "tensor_rank")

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
def connect(
    launch: Launch,
    layout: Layout,
    timeout: timedelta = timedelta(minutes=30),
    store: dist.Store | None = None,
) -> Iterator[Topology]:
    if dist.is_initialized():
        raise UserError(
            "training makes its own process group; first end yours with dist.destroy_process_group()"
        )
    launch.export()
    device = local_device(launch)
    with ExitStack() as at_end:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        else:
            at_end.enter_context(tuned_for_training(launch.local_ranks))
        at_end.callback(setattr, deepspeed_groups, "mpu", deepspeed_groups.mpu)  # A global of DeepSpeed's.
        own_gpu = [device.index] if device.type == "cuda" else None  # Or a barrier would guess it.
        _join_world(launch, own_gpu, timeout, store)
        yield Topology(
            launch,
            layout,
            device,
            replica_group=_group_along(layout, timeout, "replica"),
            tensor_group=_group_along(layout, timeout, "tensor_rank") if layout.tensor > 1 else None,
            links=_open_links(layout, launch.rank, own_gpu, timeout),
            host_group=new_host_group(timeout),
            timeout=timeout,
            at_end=at_end,
        )
    # Not after an error: the other ranks may never come.
    dist.barrier(device_ids=own_gpu)
    dist.destroy_process_group()


def _join_world(
    launch: Launch, own_gpu: list[int] | None, timeout: timedelta, store: dist.Store | None
) -> None:
    if store:
        store.set_timeout(timeout)
    dist.init_process_group(
        "nccl" if own_gpu else "gloo",
        store=dist.HashStore() if launch.ranks == 1 else store,  # One process needs no port.
        rank=launch.rank,
        world_size=launch.ranks,
        timeout=timeout,
    )
    dist.barrier(device_ids=own_gpu)


def _group_along(layout: Layout, timeout: timedelta, *axes: str) -> dist.ProcessGroup:
    """The ranks whose place differs from this one's only in these fields.

    NCCL opens each group at once, with buffers on the GPU, so Megatron's dozens of groups are not made.
    """
    origin = dict.fromkeys(axes, 0)
    members = map_reduce(range(layout.ranks), lambda rank: layout.place(rank)._replace(**origin))
    group, _ = dist.new_subgroups_by_enumeration([*members.values()], timeout)
    assert isinstance(group, dist.ProcessGroup)
    return group


def _open_links(layout: Layout, rank: int, own_gpu: list[int] | None, timeout: timedelta) -> dict[int, Link]:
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
