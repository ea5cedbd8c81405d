"""Whether a run's last weights are a model. No step has tried them, and those before may have misled."""

import math

from hive_mega.parallel.sharded_model import NORM_CHUNK, ShardedModel
from hive_mega.train.feed import Feed
from hive_mega.train.step import Trainer

SAMPLES = 8  # Or one for each replica.
TOLERATED_GROWTH = 1.5  # Of the loss, over the run's first and over that of guessing.
# Of the trained weights, where sound ones are far below 1. Norms hide huge ones from the loss.
TOLERATED_ROOT_MEAN_SQUARE = 3


def find_divergence(trainer: Trainer, feed: Feed, step: int, first_loss: float) -> str | None:
    """On samples of `step`, the last that was finite, so that a bad sample is not blamed on the weights."""
    config, count = feed.config, max(SAMPLES, feed.planner.replicas)
    ids, depths = feed.draw(step)
    loss = trainer.rehearse(feed.work(step, ids[:count], depths[:count], training=True))
    guessing = math.log(config.model.backbone.vocab_rows)
    if not loss <= TOLERATED_GROWTH * max(first_loss, guessing):
        return f"the loss has gone from {first_loss:.3g} to {loss:.3g} after step {step}"
    if not (size := _root_mean_square(trainer.sharded)) <= TOLERATED_ROOT_MEAN_SQUARE:
        return f"its trained weights have grown to a typical size of {size:.3g} after step {step}"
    return None


def _root_mean_square(sharded: ShardedModel) -> float:
    pieces = [sharded.piece(name, "weights") for name in sharded.shards if name in sharded.trained]
    squares = sum(chunk.dot(chunk).item() for piece in pieces for chunk in piece.split(NORM_CHUNK))
    shares = sharded.topology.collect((squares, sum(map(len, pieces))))
    return math.sqrt(sum(total for total, _ in shares) / sum(count for _, count in shares))
