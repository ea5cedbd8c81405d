"""Starts ranks on this machine. Each contender gets fresh processes, as DeepSpeed keeps global state."""

import multiprocessing
import os
import socket
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import closing, suppress
from signal import SIGKILL
from typing import Any

import torch


class Ranks:
    """Processes that keep their state from one call to the next. The first call starts them."""

    def __init__(self, count: int, threads: int | None = None) -> None:
        self.count, self.threads = count, threads
        self._pools: list[ProcessPoolExecutor] = []
        self._process_ids: list[int] = []

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """On all ranks at once. Returns rank 0's result."""
        if not self._pools:
            self._start()
        calls = [pool.submit(function, *arguments) for pool in self._pools]
        for ended in wait(calls, return_when=FIRST_EXCEPTION).done:
            ended.result()
        return calls[0].result()

    def close(self) -> None:
        """They are killed, since after one rank's error the others would wait for it for ever."""
        for process_id in self._process_ids:
            with suppress(ProcessLookupError):
                os.kill(process_id, SIGKILL)
        for pool in self._pools:
            pool.shutdown()
        self._pools, self._process_ids = [], []

    def _start(self) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        context = multiprocessing.get_context("spawn")
        self._pools = [ProcessPoolExecutor(1, context) for _ in range(self.count)]
        starts = [
            pool.submit(_become_rank, rank, self.count, port, self.threads)
            for rank, pool in enumerate(self._pools)
        ]
        self._process_ids = [start.result() for start in starts]


def run_on_ranks(
    ranks: int, function: Callable[..., Any], *arguments: Any, threads: int | None = None
) -> Any:
    with closing(Ranks(ranks, threads)) as started:
        return started.call(function, *arguments)


def _become_rank(rank: int, ranks: int, port: int, threads: int | None) -> int:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks)
    )
    if threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)
    return os.getpid()
