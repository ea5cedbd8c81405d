"""Quick measurements of a rank's device and of the links between the ranks."""

import socket
import timeit
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from hive_mega.kernels.matrix_rate import matrix_flop_per_s
from hive_mega.parallel.topology import Topology

MESSAGE_BYTES = {"cuda": 2**30, "cpu": 2**23}
REPEATS = 5


class DeviceReport(NamedTuple):
    host: str
    name: str
    free_gib: float
    tflops: float


def probe_device(topology: Topology, dtype: torch.dtype) -> DeviceReport:
    device = topology.device
    if device.type == "cuda":
        name, free = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[0]
    else:
        name, free = "CPU", psutil.virtual_memory().available
    tflops = matrix_flop_per_s(device, dtype, seconds=0.5) / 1e12
    return DeviceReport(socket.gethostname(), name, free / 2**30, tflops)


def probe_collectives(topology: Topology) -> dict[str, float]:
    """Bus bandwidth in GB/s, which compares with a link's speed at any number of ranks."""
    ranks, device = topology.launch.ranks, topology.device
    whole = torch.zeros(ranks, MESSAGE_BYTES[device.type] // 4 // ranks, device=device)
    own, moved = whole[0].clone(), whole.nbytes * (ranks - 1) / ranks / 1e9
    return {
        "all-gather": moved / _best_seconds(lambda: dist.all_gather(list(whole), own), topology),
        "all-reduce": 2 * moved / _best_seconds(lambda: dist.all_reduce(whole), topology),
    }


def _best_seconds(action: Callable[[], object], topology: Topology) -> float:
    def to_its_end() -> None:
        action()
        topology.synchronize()

    return min(timeit.repeat(to_its_end, setup=topology.synchronize, repeat=REPEATS, number=1))
