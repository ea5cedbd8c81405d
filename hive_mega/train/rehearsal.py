"""Made-up steps, the same for every replica, that meet what a run's real ones will."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hive_mega.data.sample import Sample
from hive_mega.schedule.order import Lengths
from hive_mega.train.feed import Feed, Work
from hive_mega.train.packing import pack_samples

SURVEYED_SAMPLES = 4096


def every_kind_of_work(feed: Feed) -> Iterator[Work]:
    """At a typical length: a loop that begins outside the gradient window, and one whose cue trains."""
    lengths, window = _survey(feed), feed.config.depth.grad_window
    tokens, tiles = round(lengths.tokens.mean()), int(np.ceil(lengths.tiles.mean()))
    yield _work(feed, [tokens] * 2, [tiles] * 2, [window + 1, 1])


def fullest_work(feed: Feed) -> Work:
    """A replica's share of a step, in micro-batches at their limit, with as many tiles as they can hold."""
    config, lengths, stages = feed.config, _survey(feed), feed.planner.placement.stages
    longest = feed.corpus.encoding.max_tokens
    # Replicas get equal costs, so one with shallow samples gets more than its share of the tokens.
    most_tokens = 2 * lengths.tokens.mean() * np.ceil(config.train.global_batch / feed.planner.replicas)
    budget = max(min(config.train.micro_batch_tokens, int(most_tokens)), min(longest, lengths.tokens.max()))
    count = -(-budget // longest)
    tokens, tiles_per_token = budget // count, (lengths.tiles / lengths.tokens).max()
    count *= 2 * stages - 1
    return _work(
        feed,
        [tokens] * count,
        [round(tokens * tiles_per_token)] * count,
        [config.depth.grad_window + 1] * count,
    )


def _survey(feed: Feed) -> Lengths:
    return feed.corpus.lengths(feed.order.ids(0, min(len(feed.corpus), SURVEYED_SAMPLES)))


def _work(feed: Feed, tokens: list[int], tiles: list[int], depths: list[int]) -> Work:
    samples = [_sample(feed, *each) for each in zip(tokens, tiles, strict=True)]
    sizes = [(len(each.input_ids), each.supervised.sum(), len(each.tiles)) for each in samples]
    alone = replace(feed.planner, replicas=1)
    plan = alone.plan_step(np.arange(len(samples)), Lengths(*np.array(sizes).T), np.array(depths))
    own, image_token = alone.plan_replica(plan, 0), feed.corpus.tokenizer.special.image
    batches = ([samples[member.slot] for member in batch.members] for batch in own.micro_batches)
    return Work(0, plan, own, [pack_samples(each, image_token) for each in batches])


def _sample(feed: Feed, tokens: int, tiles: int) -> Sample:
    """Black tiles, then supervised text."""
    encoding, special = feed.corpus.encoding, feed.corpus.tokenizer.special
    image_tokens = tiles * encoding.tokens_per_tile
    is_text = np.arange(max(tokens, image_tokens + 2)) >= image_tokens
    pixels = np.zeros((tiles, 3, encoding.tile_size, encoding.tile_size), np.uint8)
    return Sample(np.where(is_text, special.begin_text, special.image).astype(np.int32), is_text, pixels)
