"""Processes for many small runs, which do more on a core each than on all cores in turn."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import torch


@contextmanager
def run_workers(jobs: int | None) -> Iterator[Executor]:
    """By default one a core, or one in all on a GPU. After an error no further run starts."""
    cores = len(os.sched_getaffinity(0))
    jobs = jobs or (1 if torch.cuda.is_available() else cores)
    pool = ProcessPoolExecutor(jobs, get_context("spawn"), _take_threads, (max(1, cores // jobs),))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _take_threads(count: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(count)
    torch.set_num_threads(count)
