"""The learning rate of each step."""

import math

from hive_mega.config import TrainConfig


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """After a linear warm-up. Any decay would reach the floor one step after the last."""
    warmup = math.ceil(config.warmup * steps)
    if step <= warmup:
        return config.lr * step / warmup
    decaying = (
        min(math.ceil(config.decay * steps), steps - warmup) if config.schedule == "wsd" else steps - warmup
    )
    done = max(0, step - 1 - (steps - decaying))
    share = {"cosine": (1 + math.cos(math.pi * done / decaying)) / 2, "constant": 1}.get(
        config.schedule, 1 - done / decaying
    )
    return config.lr * (config.lr_floor + (1 - config.lr_floor) * share)
