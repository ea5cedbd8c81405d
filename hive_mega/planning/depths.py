"""How deep each sample loops."""

from functools import lru_cache

import numpy as np

from hive_mega.config import Config, DepthConfig, cue_taps
from hive_mega.seeds import Stream, derive_seed

RAMP_LEVELS = 128  # So that few distributions need computing.


def ramp_share(depth: DepthConfig, progress: np.ndarray | float) -> np.ndarray:
    """Of the iterations past the first, once that share of the steps is done, by McLeish et al.'s curve."""
    risen = np.minimum(np.divide(progress, depth.ramp), 1) if depth.ramp else np.ones_like(progress)
    return np.floor((1 - np.sqrt(1 - risen)) * RAMP_LEVELS) / RAMP_LEVELS


def typical_depth(depth: DepthConfig, progress: np.ndarray | float = 1) -> np.ndarray:
    """The mean, were it not for the draws that `least` raises."""
    past_first = depth.fixed - 1 if depth.fixed else depth.mean
    return np.maximum(1 + past_first * ramp_share(depth, progress), depth.least)


def draw_depths(config: Config, step: int, progress: float = 1) -> np.ndarray:
    """A depth for each place in the batch. Alone, each has exactly the configured distribution.

    `progress` is the share of the run's steps that came before this one.
    """
    depth, count = config.depth, config.train.global_batch
    if depth.fixed or not (share := float(ramp_share(depth, progress))):
        return np.full(count, round(float(typical_depth(depth, progress))))
    random = np.random.default_rng(derive_seed(config.run.seed, Stream.DEPTHS, step))
    cumulative = depth_distribution(depth.mean * share, depth.sigma)
    quantiles = (random.permutation(count) + random.random(count)) / count
    if depth.draw == "per_step":
        # Only loops this short give a cue merger a gradient, so every step keeps its share of them.
        deepest_shallow = min(depth.grad_window + len(config.model.vision.taps) - 1, len(cumulative) - 1)
        shallow_share = cumulative[deepest_shallow]
        quantiles[quantiles >= shallow_share] = random.uniform(shallow_share, 1)
    return np.maximum(np.searchsorted(cumulative, quantiles, side="right"), depth.least)


def merger_shares(depth: DepthConfig, taps: int, persistent: bool = False) -> list[float]:
    """For each cue merger, the share of the samples whose cue from it is there inside the gradient window."""
    masses = (
        [*[0] * (depth.fixed - 1), 1] if depth.fixed else np.diff(depth_distribution(depth.mean, depth.sigma))
    )
    shares = [0.0] * taps
    for drawn, chance in enumerate(masses, 1):
        each = max(drawn, depth.least)
        for tap in cue_taps(each, taps)[0 if persistent else max(0, each - depth.grad_window) :]:
            shares[tap] += float(chance)
    return shares


@lru_cache(RAMP_LEVELS)
def depth_distribution(mean: float, sigma: float) -> np.ndarray:
    """P(depth <= i) at index i, for depth = 1 + Poisson(rate) and a log-normal rate of that mean."""
    normal = np.linspace(-6, 6, 601)
    log_rates = np.log(mean) - sigma**2 / 2 + sigma * normal
    counts = np.arange(int(np.exp(log_rates[-1])) + 32)
    log_factorials = np.cumsum(np.log(np.maximum(counts, 1)))
    mass = sum(
        np.exp(counts * log_rate - np.exp(log_rate) - log_factorials - z**2 / 2)
        for z, log_rate in zip(normal, log_rates, strict=True)
    )
    cumulative = np.concatenate([[0], np.cumsum(mass)])
    return cumulative / cumulative[-1]
