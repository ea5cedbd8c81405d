"""Settings of the process that matter when a CPU does the arithmetic."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import torch

from hive_mega.kernels.crowding import share_cores

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From malloc.h.


def keep_freed_memory() -> None:
    """By default freed tensors go back to the system, and each step pays for all their page faults again."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, -1)


def use_threads(count: int) -> None:
    """`count` for the calling thread, and one for all that start later, such as gloo's.

    Once two threads have had teams, OpenMP finds more workers than cores and lets them sleep between
    operations. Waking them makes a small model slower on two cores than on one.
    """
    torch.get_num_threads()  # Makes torch initialise this thread now, not later with the others' count.
    torch.set_num_threads(count)
    with ThreadPoolExecutor(1) as other:
        other.submit(torch.set_num_threads, 1).result()
    if count > 1:
        share_cores()
