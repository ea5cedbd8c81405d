"""How far a score can be trusted. Questions about the same images are alike, so they form one unit."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
PERMUTATIONS = 9999


class Mark(NamedTuple):
    score: float  # For a loss, its mean over the tokens.
    unit: Hashable
    weight: float = 1  # For a loss, the tokens.


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # None if there is only one unit.


def estimate_share(marks: Sequence[Mark]) -> Estimate:
    """Wilson's interval, for as many independent questions as would give the same variance."""
    share, variance, units = _mean_and_variance(marks)
    count = min(len(marks), share * (1 - share) / variance) if variance > 1e-18 else units
    quantile = stats.norm.ppf((1 + CONFIDENCE) / 2)
    if 1 < units < len(marks):  # Few units tell that variance badly; Korn and Graubard's correction.
        count = max(min(count, units), count * (quantile / stats.t.ppf((1 + CONFIDENCE) / 2, units - 1)) ** 2)
    spread = quantile**2 / count
    middle = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * (share * (1 - share) + spread / 4)) / (1 + spread)
    return Estimate(share, (max(0.0, float(middle - half)), min(1.0, float(middle + half))))


def estimate_mean(marks: Sequence[Mark]) -> Estimate:
    """Student's interval."""
    mean, variance, units = _mean_and_variance(marks)
    if units < 2:
        return Estimate(mean, None)
    half = float(stats.t.ppf((1 + CONFIDENCE) / 2, units - 1)) * math.sqrt(variance * units / (units - 1))
    return Estimate(mean, (mean - half, mean + half))


def chance_of_difference(differences: Sequence[Mark]) -> float:
    """The two-sided p-value of swapping each unit's sides at random. For single questions it is McNemar's."""
    sums = _by_unit(differences)[0]
    if len(sums := sums[sums != 0]) < 2:
        return 1.0
    test = stats.permutation_test(
        (sums,), np.sum, permutation_type="samples", n_resamples=PERMUTATIONS, batch=100, rng=0
    )
    return float(test.pvalue)


def _mean_and_variance(marks: Sequence[Mark]) -> tuple[float, float, int]:
    """With the number of units. The variance is the mean's."""
    sums, weights = _by_unit(marks)
    mean = math.fsum(sums) / weights.sum()
    return float(mean), float(np.square(sums - mean * weights).sum() / weights.sum() ** 2), len(sums)


def _by_unit(marks: Sequence[Mark]) -> np.ndarray:
    """Each unit's weighted sum of scores, and its weight."""
    totals: dict[Hashable, np.ndarray] = {}
    for score, unit, weight in marks:
        totals[unit] = totals.get(unit, 0) + np.array([score * weight, weight], float)
    return np.array([*totals.values()]).T
