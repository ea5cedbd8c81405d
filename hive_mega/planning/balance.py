"""Splitting samples into groups: of even cost for ranks, of bounded size for micro-batches."""

import heapq
from bisect import bisect_right, insort
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

EVENING_TRIES = 8
# Each search looks at a bounded part, so that planning takes time in proportion to the batch.
SWAP_PARTNERS = 64  # Of the groups, in turns.
SWAP_CANDIDATES = 16  # Of a group's items, spread over their costs.
OPEN_BINS = 32  # The newest.


def balance(costs: np.ndarray, groups: int) -> list[np.ndarray]:
    """Indices into `costs` for each group, with the dearest group as cheap as we can quickly make it."""
    filling: list[list[int]] = [[] for _ in range(groups)]
    loads = [(0.0, group) for group in range(groups)]
    for item in np.argsort(-costs, kind="stable").tolist():
        load, group = loads[0]
        filling[group].append(item)
        heapq.heapreplace(loads, (load + float(costs[item]), group))
    members = [np.array(items, dtype=np.int64) for items in filling]
    candidates = [items[:: len(items) // SWAP_CANDIDATES + 1] for items in members]  # Views.
    loads.sort()
    stride, failures = -(-groups // SWAP_PARTNERS), 0
    for turn in range(2 * groups if len(costs) > groups > 1 else 0):
        partners = range(turn % stride, groups - 1, stride)
        failures = 0 if _relieve_dearest(costs, candidates, loads, partners) else failures + 1
        if failures == stride:
            break
    return [np.sort(items) for items in members]


def _relieve_dearest(
    costs: np.ndarray, members: list[np.ndarray], loads: list[tuple[float, int]], partners: range
) -> bool:
    """Make the swap that lowers the dearest group most, if one does. `partners` index the sorted `loads`."""
    (most, dearest), offers = loads[-1], [members[loads[partner][1]] for partner in partners]
    sizes = [len(offer) for offer in offers]
    moved = costs[members[dearest], None] - costs[np.concatenate(offers)]
    gains = np.minimum(moved, most - np.repeat([loads[partner][0] for partner in partners], sizes) - moved)
    own, other = divmod(int(gains.argmax()), gains.shape[1])
    if gains[own, other] <= 1e-4 * most:
        return False
    chosen, shift = bisect_right(list(accumulate(sizes)), other), float(moved[own, other])
    offer, place = offers[chosen], other - sum(sizes[:chosen])
    members[dearest][own], offer[place] = offer[place], members[dearest][own]
    loads.pop()
    load, group = loads.pop(partners[chosen])
    insort(loads, (most - shift, dearest))
    insort(loads, (load + shift, group))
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
    for item, size in zip(items, sizes[list(items)].tolist(), strict=True):
        still_open = range(max(0, len(bins) - OPEN_BINS), len(bins))
        index = next((index for index in still_open if size <= room[index]), len(bins))
        if index == len(bins):
            bins.append([])
            room.append(budget)
        bins[index].append(item)
        room[index] -= size
    return bins
