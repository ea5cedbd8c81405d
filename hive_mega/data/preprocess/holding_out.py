"""Which groups of samples become the validation set."""

import math

import numpy as np

from hive_mega.errors import UserError

TOLERANCE = 0.2  # Of the share asked for.


def choose_held_out(groups: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Whether each sample is held out. `groups` numbers them from 0, and no group is parted."""
    sizes, target = np.bincount(groups), share * len(groups)
    slack = max(TOLERANCE * target, 0.5)
    least, most = max(1, math.ceil(target - slack)), min(math.floor(target + slack), len(groups) - 1)
    order = np.random.default_rng([seed, 1]).permutation(len(sizes))
    chosen = _filled([], order, sizes, max(round(target), least))
    if not least <= sizes[chosen].sum() <= most:
        # Small groups cannot jump over the range, so only the large ones need a search.
        small, large = order[sizes[order] <= slack], order[sizes[order] > slack]
        start = _subset_within(large, sizes, least - int(sizes[small].sum()), most)
        chosen = _filled(start, small, sizes, most)
    if not least <= sizes[chosen].sum() <= most:
        raise UserError(
            f"--valid-share {share:g} asks for {target:.3g} of {len(groups):,} samples, and no choice comes "
            "within a fifth of that: samples with the same picture or question stay together, in "
            f"{len(sizes):,} groups of {sizes.min():,} to {sizes.max():,}. Choose another share"
        )
    return np.isin(groups, chosen)


def _filled(chosen: list[int], order: np.ndarray, sizes: np.ndarray, most: int) -> list[int]:
    chosen, room = [*chosen], most - int(sizes[chosen].sum())
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if size <= room:
            chosen.append(group)
            room -= size
    return chosen


def _subset_within(order: np.ndarray, sizes: np.ndarray, least: int, most: int) -> list[int]:
    """Empty if there is none."""
    subsets: dict[int, list[int]] = {0: []}  # By their sum.
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if max(subsets) >= least:
            break
        subsets |= {
            total + size: [*subset, group] for total, subset in subsets.items() if total + size <= most
        }
    return subsets[max(subsets)]
