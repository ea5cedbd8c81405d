"""Whether a run's last weights are a model. No step has tried them, and those before may have misled."""

import math

from hive_mega.schedule.depths import draw_depths
from hive_mega.train.feed import Feed
from hive_mega.train.trainer import Trainer

SAMPLES = 8  # Or one for each replica.
TOLERATED_GROWTH = 2  # Of the loss, over the run's first and over that of guessing.


def find_divergence(trainer: Trainer, feed: Feed, step: int, first_loss: float) -> str | None:
    """On samples of `step`, the last that was finite, so that a bad sample is not blamed on the weights."""
    config, count = feed.config, max(SAMPLES, feed.planner.replicas)
    ids, depths = feed.order.batch(step, config.train.global_batch), draw_depths(config, step)
    loss = trainer.rehearse(feed.work(step, ids[:count], depths[:count], training=True))
    guessing = math.log(config.model.backbone.vocab_rows)
    if loss <= TOLERATED_GROWTH * max(first_loss, guessing):
        return None
    return f"the loss has gone from {first_loss:.3g} to {loss:.3g} after step {step}"
