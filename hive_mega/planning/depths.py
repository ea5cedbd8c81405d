"""How deep each sample loops."""

from functools import cache

import numpy as np

from hive_mega.config import Config, DepthConfig, cue_taps
from hive_mega.seeds import Stream, derive_seed


def draw_depths(config: Config, step: int) -> np.ndarray:
    """A depth for each place in the batch. Alone, each has exactly the configured distribution."""
    depth, count = config.depth, config.train.global_batch
    if depth.fixed:
        return np.full(count, depth.fixed)
    random = np.random.default_rng(derive_seed(config.run.seed, Stream.DEPTHS, step))
    cumulative = depth_distribution(depth.mean, depth.sigma)
    quantiles = (random.permutation(count) + random.random(count)) / count
    if depth.draw == "per_step":
        # Only loops this short give a cue merger a gradient, so every step keeps its share of them.
        deepest_shallow = min(depth.grad_window + len(config.model.vision.taps) - 1, len(cumulative) - 1)
        shallow_share = cumulative[deepest_shallow]
        quantiles[quantiles >= shallow_share] = random.uniform(shallow_share, 1)
    return np.searchsorted(cumulative, quantiles, side="right")


def merger_shares(depth: DepthConfig, taps: int) -> list[float]:
    """For each cue merger, the share of the samples whose cue from it enters inside the gradient window."""
    if depth.fixed:
        chances = {depth.fixed: 1.0}
    else:
        masses = np.diff(depth_distribution(depth.mean, depth.sigma))[: depth.grad_window + taps]
        chances = dict(enumerate(masses.tolist(), 1))
    shares = [0.0] * taps
    for each, chance in chances.items():
        for tap in cue_taps(each, taps)[max(0, each - depth.grad_window) :]:
            shares[tap] += chance
    return shares


@cache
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
