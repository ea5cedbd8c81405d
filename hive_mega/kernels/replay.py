"""CUDA graphs for passes so short that the host could not launch their kernels in time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from threading import Lock

import torch

POOL_BYTES = 2**32  # More than the temporaries of a graph.


class Replayed:
    """`work` reads and writes only tensors that outlive it, and never waits for the GPU.

    Its first call is an ordinary one, in which it may compile. The second records it.
    """

    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        self._work, self._device = work, device
        self._is_warm = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if not self._is_warm:
            self._work()
            self._is_warm = True
            return
        self._graph = self._graph or _recorder(self._device).record(self._work)
        self._graph.replay()


@dataclass
class _Recorder:
    """All graphs of a device keep their temporaries in one pool, which lasts as long as the latest."""

    stream: torch.cuda.Stream
    latest: torch.cuda.CUDAGraph | None = None
    lock: Lock = field(default_factory=Lock)

    def record(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would wait for the GPU and empty the allocator's cache each time."""
        if (
            torch.cuda.mem_get_info(self.stream.device)[0] < POOL_BYTES
        ):  # It cannot be emptied while recording.
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with self.lock, torch.cuda.stream(self.stream):
            pool = self.latest.pool() if self.latest else None
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
            self.latest = graph
        return graph


@cache
def _recorder(device: torch.device) -> _Recorder:
    return _Recorder(torch.cuda.Stream(device))
