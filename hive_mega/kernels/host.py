"""Settings of the process that matter when a CPU does the arithmetic."""

import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from hive_mega.kernels.crowding import share_cores, sharing_ends

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # From malloc.h.
# By default freed tensors go back to the system, and each step pays for all their page faults again.
KEEP_FREED_MEMORY = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
# Once set, glibc no longer adapts its thresholds. These are the ones that it would grow to.
RETURN_FREED_MEMORY = {M_MMAP_MAX: 2**16, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}


@contextmanager
def tuned_for_training(local_ranks: int) -> Iterator[None]:
    """This rank's share of the cores for the calling thread, and one for all that start later, as gloo's do.

    Once two threads have had teams, OpenMP finds more workers than cores and lets them sleep between
    operations. Waking them makes a small model slower on two cores than on one.
    """
    before = torch.get_num_threads()  # Makes torch initialise this thread now, not with the others' count.
    share = max(1, len(os.sched_getaffinity(0)) // local_ranks)
    try:
        _tell_malloc(KEEP_FREED_MEMORY)
        torch.set_num_threads(count := before if "OMP_NUM_THREADS" in os.environ else share)
        with ThreadPoolExecutor(1) as other:
            other.submit(torch.set_num_threads, 1).result()
        with sharing_ends():
            if count > 1:
                share_cores()
            yield
    finally:
        torch.set_num_threads(before)
        _tell_malloc(RETURN_FREED_MEMORY)


def _tell_malloc(options: dict[int, int]) -> None:
    for option, value in options.items():
        ctypes.CDLL(None).mallopt(option, value)
