"""Splits a step's time into named phases, which a profiler trace shows too."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch.profiler import record_function

from hive_mega.parallel.topology import Topology


class Stopwatch:
    """A phase inside another counts only as itself. A GPU reads its own clock, so the host never waits."""

    def __init__(self, topology: Topology) -> None:
        self.topology, self._on_gpu = topology, topology.device.type == "cuda"
        self._open: list[str | None] = [None]
        self._marks: list[tuple[str | None, Any]] = []  # The phase that begins, and when.

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._open.append(name)
        self._mark()
        with record_function(name):
            yield
        self._open.pop()
        self._mark()

    def take(self) -> dict[str, float]:
        """The seconds since the last call, once the device has finished."""
        self.topology.synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (name, start), (_, end) in pairwise(self._marks):
            if name:
                seconds[name] += start.elapsed_time(end) / 1e3 if self._on_gpu else end - start
        self._marks = []
        return dict(seconds)

    def _mark(self) -> None:
        now = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if isinstance(now, torch.cuda.Event):
            now.record()
        self._marks.append((self._open[-1], now))
