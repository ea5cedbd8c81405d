"""Made-up steps, the same for every replica, that meet what a run's real ones will."""

from dataclasses import replace

import numpy as np

from hive_mega.config import DepthConfig
from hive_mega.data.encoding.sample import Sample
from hive_mega.planning.plan import RING_FILLS
from hive_mega.train.feed import Feed, Work


def varied_work(feed: Feed) -> Work:
    """At a typical length: a loop that begins outside the gradient window, and one whose cue trains."""
    lengths, depth = feed.survey(), feed.config.depth
    tokens, tiles = round(lengths.tokens.mean()), int(np.ceil(lengths.tiles.mean()))
    return _work(feed, [tokens] * 2, [tiles] * 2, [_deep_enough(depth), 1])


def fullest_work(feed: Feed) -> Work:
    """Micro-batches at their limit, as rich in tiles as any sample, and enough to fill a ring."""
    config, lengths, planner = feed.config, feed.survey(), feed.planner
    tiles_per_token, longest = (lengths.tiles / lengths.tokens).max(), lengths.tokens.max()
    limit = planner.budget.tokens / (1 + tiles_per_token * planner.budget.tokens_per_tile)
    # A replica with shallow samples gets more than its share of the tokens, but not twice as many.
    share = 2 * lengths.tokens.mean() * np.ceil(config.train.global_batch / planner.replicas)
    filled = int(max(min(limit, share), longest))
    per_micro_batch, stages = -(-filled // longest), planner.placement.stages
    micro_batches = 1 if stages == 1 else min(max(RING_FILLS) * stages, int(np.ceil(share / filled)))
    tokens, count = filled // per_micro_batch, per_micro_batch * micro_batches
    tiles, depth = int(tokens * tiles_per_token), _deep_enough(config.depth)
    return _work(feed, [tokens] * count, [tiles] * count, [depth] * count)


def _deep_enough(depth: DepthConfig) -> int:
    return min(depth.fixed or depth.grad_window + 1, depth.grad_window + 1)


def _work(feed: Feed, tokens: list[int], tiles: list[int], depths: list[int]) -> Work:
    samples = [_sample(feed, *each) for each in zip(tokens, tiles, strict=True)]
    alone = Feed(feed.corpus, replace(feed.planner, replicas=1), 0, feed.config)
    return alone.made_up(samples, depths, training=True)


def _sample(feed: Feed, tokens: int, tiles: int) -> Sample:
    """Black tiles, then supervised text."""
    encoding, special = feed.corpus.encoding, feed.corpus.tokenizer.special
    image_tokens = tiles * encoding.tokens_per_tile
    is_text = np.arange(max(tokens, image_tokens + 2)) >= image_tokens
    pixels = np.zeros((tiles, 3, encoding.tile_size, encoding.tile_size), np.uint8)
    return Sample(np.where(is_text, special.begin_text, special.image).astype(np.int32), is_text, pixels)
