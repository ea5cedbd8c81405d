"""Which sample comes at which position: a pure function of the seed, so resuming needs no saved state."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

WEIGHT_RESOLUTION = 2**20


class Lengths(NamedTuple):
    """What planning needs to know of some samples, one entry each."""

    tokens: np.ndarray
    supervised: np.ndarray
    tiles: np.ndarray


class SampleOrder:
    """An endless stream of sample ids, counted through the sets' shards in turn.

    `shard_sizes` has each set's samples per shard. Without `weights`, sets mix by size and an epoch
    holds every sample once.
    """

    def __init__(
        self,
        shard_sizes: Sequence[Sequence[int]],
        seed: int,
        window: int,
        weights: Sequence[float] | None = None,
    ) -> None:
        sizes = [int(sum(shards)) for shards in shard_sizes]
        self._quotas = sizes
        if weights:
            self._quotas = [max(1, round(WEIGHT_RESOLUTION * weight / sum(weights))) for weight in weights]
        # The sets share the window, so that a mix needs no larger a cache than one set.
        self.windows = [max(1, window * quota // sum(self._quotas)) for quota in self._quotas]
        self._streams = [
            _ShuffledSet(np.asarray(shards), sum(sizes[:number]), self.windows[number], (seed, number))
            for number, shards in enumerate(shard_sizes)
        ]

    def batch(self, step: int, size: int) -> np.ndarray:
        """Steps count from 1."""
        return self.ids((step - 1) * size, size)

    def ids(self, start: int, count: int) -> np.ndarray:
        ids = np.empty(count, np.int64)
        free = np.arange(count)
        for number, stream in enumerate(self._streams):
            # Each set takes evenly spaced turns among the positions that the sets before it left free.
            quota, total = self._quotas[number], sum(self._quotas[number:])
            drawn_before, remainder = divmod(int(start) * quota, total)
            takes = np.diff((remainder + np.arange(len(free) + 1) * quota) // total) > 0
            ids[free[takes]] = stream.ids(drawn_before, int(takes.sum()))
            free, start = free[~takes], start - drawn_before
        return ids


class _ShuffledSet:
    """One set, epoch after epoch: its shards shuffled, then its samples within each window."""

    def __init__(self, shard_sizes: np.ndarray, first_id: int, window: int, seed: tuple[int, int]) -> None:
        self._shard_sizes = shard_sizes
        self._first_ids = first_id + np.cumsum(shard_sizes) - shard_sizes
        self._size = int(shard_sizes.sum())
        self._window = window
        self._seed = seed
        self._shard_order = lru_cache(maxsize=2)(self._shuffle_shards)
        self._window_ids = lru_cache(maxsize=2)(self._shuffle_window)

    def ids(self, start: int, count: int) -> np.ndarray:
        runs, stop = [np.empty(0, np.int64)], start + count
        while start < stop:
            epoch, position = divmod(start, self._size)
            window, offset = divmod(position, self._window)
            runs.append(self._window_ids(epoch, window)[offset : offset + stop - start])
            start += len(runs[-1])
        return np.concatenate(runs)

    def _shuffle_shards(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Their order, and the position at which each then starts."""
        shards = self._generator(epoch).permutation(len(self._shard_sizes))
        return shards, np.cumsum(self._shard_sizes[shards]) - self._shard_sizes[shards]

    def _shuffle_window(self, epoch: int, window: int) -> np.ndarray:
        shards, starts = self._shard_order(epoch)
        positions = np.arange(window * self._window, min((window + 1) * self._window, self._size))
        slots = np.searchsorted(starts, positions, side="right") - 1
        ids = self._first_ids[shards[slots]] + positions - starts[slots]
        return self._generator(epoch, window).permutation(ids)

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))
