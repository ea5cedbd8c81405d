"""Real ranks over gloo, forked from a server that has done the slow imports once."""

import multiprocessing
import os
import secrets
import socket
import time
from contextlib import suppress
from multiprocessing.connection import wait

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.slow_imports"])
# Below those that the kernel hands out, or a socket of gloo's might take one before rank 0 does.
PORTS = range(20_000, 32_000)


def free_port():
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := secrets.choice(PORTS)))
            return port


def start_ranks(ranks, function, *arguments):
    port = free_port()
    processes = [
        CONTEXT.Process(target=_as_rank, args=(rank, ranks, port, function, arguments))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    return processes


def join_ranks(processes, timeout=300):
    """Their exit codes. Unlike a launcher, this ends no rank because another failed."""
    deadline = time.monotonic() + timeout
    while (alive := [process for process in processes if process.is_alive()]) and time.monotonic() < deadline:
        wait([process.sentinel for process in alive], deadline - time.monotonic())
    for process in alive:
        process.kill()
    assert not alive, "a rank hangs"
    return [process.exitcode for process in processes]


def run_ranks(ranks, function, *arguments, timeout=300):
    assert join_ranks(start_ranks(ranks, function, *arguments), timeout) == [0] * ranks


def _as_rank(rank, ranks, port, function, arguments):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks)
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    function(*arguments)
