"""Evaluation on several devices: each rank holds the whole model and answers its share."""

import atexit
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TextIO

import torch
import torch.distributed as dist
from more_itertools import chunked
from tqdm import tqdm

from hive_mega.cluster.launcher import Launch
from hive_mega.generate.batching import WINDOW

PATIENCE = timedelta(hours=12)  # Ranks wait while the first downloads a benchmark.


def join_ranks(store: dist.Store | None = None) -> tuple[int, int]:
    """This process's rank and the number of ranks. Under a launcher it takes its own GPU."""
    launch = Launch.from_environment()
    if launch.ranks == 1:
        return 0, 1
    launch.export()
    if torch.cuda.is_available():
        torch.cuda.set_device(launch.local_rank % torch.cuda.device_count())
    if not dist.is_initialized():
        if store:
            store.set_timeout(PATIENCE)
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, None, PATIENCE, launch.ranks, launch.rank, store)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return launch.rank, launch.ranks


def own_share[T](items: Sequence[T]) -> Sequence[T]:
    """One stretch for each rank keeps the questions about an image together."""
    rank, ranks = join_ranks()
    return items[rank * len(items) // ranks : (rank + 1) * len(items) // ranks]


def in_windows[T](questions: Sequence[T], terminal: TextIO | None = None) -> Iterator[list[T]]:
    """As many at a time as are sorted into batches. The first rank shows a bar."""
    hidden = True if join_ranks()[0] else None
    with tqdm(total=len(questions), unit="question", leave=False, disable=hidden, file=terminal) as bar:
        for window in chunked(questions, WINDOW):
            yield window
            bar.update(len(window))


def gather_all[T](items: list[T]) -> list[T]:
    """Every rank's items, on every rank."""
    if join_ranks()[1] == 1:
        return items
    shares: list[list[T]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(shares, items)
    return [item for share in shares for item in share]
