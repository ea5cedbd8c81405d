"""Splitting samples into groups: of even cost for ranks, of bounded size for micro-batches."""

import heapq
from collections.abc import Sequence

import numpy as np

EVENING_TRIES = 8


def balance(costs: np.ndarray, groups: int) -> list[np.ndarray]:
    """Indices into `costs` for each group, with the dearest group as cheap as we can quickly make it."""
    group_of = np.empty(len(costs), dtype=np.int64)
    heap = [(0.0, group) for group in range(groups)]
    for item in np.argsort(-costs, kind="stable").tolist():
        load, group = heap[0]
        group_of[item] = group
        heapq.heapreplace(heap, (load + float(costs[item]), group))
    for _ in range(2 * groups):
        if not _relieve_dearest(costs, group_of, groups):
            break
    return [np.flatnonzero(group_of == group) for group in range(groups)]


def _relieve_dearest(costs: np.ndarray, group_of: np.ndarray, groups: int) -> bool:
    """Make the swap that lowers the dearest group most, if one does."""
    loads = np.bincount(group_of, costs, groups)
    dearest = loads.argmax()
    members = np.flatnonzero(group_of == dearest)
    moved = costs[members, None] - costs
    gains = np.minimum(moved, loads[dearest] - loads[group_of] - moved)
    member, other = np.unravel_index(gains.argmax(), gains.shape)
    if gains[member, other] <= 1e-4 * loads[dearest]:
        return False
    group_of[members[member]], group_of[other] = group_of[other], dearest
    return True


def packings(items: Sequence[int], sizes: np.ndarray, budget: float) -> list[list[list[int]]]:
    """First fit's bins. Before them come as many even ones, if it finds such: a nearly empty bin is slow."""
    bins = _first_fit(items, sizes, budget)
    if len(bins) > 1:
        even = min(sizes[list(items)].sum() / len(bins), budget)
        for tighter in np.linspace(even, budget, EVENING_TRIES, endpoint=False):
            if len(evener := _first_fit(items, sizes, tighter)) <= len(bins):
                return [evener, bins]
    return [bins]


def _first_fit(items: Sequence[int], sizes: np.ndarray, budget: float) -> list[list[int]]:
    """It keeps the order within a bin. An item past the budget goes alone."""
    bins: list[list[int]] = []
    room: list[float] = []
    for item in items:
        index = next((index for index, free in enumerate(room) if sizes[item] <= free), len(bins))
        if index == len(bins):
            bins.append([])
            room.append(budget)
        bins[index].append(item)
        room[index] -= float(sizes[item])
    return bins
