"""Lets OpenMP's threads sleep between operations for as long as other work wants their cores.

Spinning is faster for a job that is alone, but holds the core that another job's thread waits for. libgomp
stops spinning while it has more threads than cores, so an idle team is the switch. No result depends on it.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

POLL_SECONDS = 0.2
TOLERATED_CORES = 0.25  # That others may take of those that our threads need.
OMP_PAUSE_SOFT = 1  # From omp.h.

_watchers: list[threading.Thread] = []  # At most one.
_ending = threading.Event()


def share_cores() -> None:
    if not _watchers:
        threads = torch.get_num_threads()
        _watchers.append(threading.Thread(target=_watch, args=[threads], name="crowding", daemon=True))
        _watchers[0].start()


@contextmanager
def sharing_ends() -> Iterator[None]:
    """With this block, if it began in it."""
    began_before = bool(_watchers)
    try:
        yield
    finally:
        if _watchers and not began_before:
            _ending.set()
            _watchers.pop().join()
            _ending.clear()


def _watch(threads: int) -> None:
    openmp, nothing = ctypes.CDLL(torch._C.__file__), ctypes.CDLL(None).getpid  # torch's own libgomp.
    cores, was_crowded = os.sched_getaffinity(0), False
    while not _ending.is_set():
        is_crowded = _taken_by_others(cores) > len(cores) - threads + TOLERATED_CORES
        if is_crowded and not was_crowded:
            openmp.GOMP_parallel(nothing, None, len(cores) + 1, 0)
        elif was_crowded and not is_crowded:
            openmp.omp_pause_resource_all(OMP_PAUSE_SOFT)  # Ends this thread's team only.
        was_crowded = is_crowded


def _taken_by_others(cores: set[int]) -> float:
    """How many of these cores other processes keep busy, over one poll."""
    start, own = time.monotonic(), time.process_time()
    percents = psutil.cpu_percent(POLL_SECONDS, percpu=True)
    busy = sum(percent for core, percent in enumerate(percents) if core in cores) / 100
    return busy - (time.process_time() - own) / (time.monotonic() - start)
