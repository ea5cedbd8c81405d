"""Independent random streams from one seed, so that no draw depends on what was drawn before it."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    WEIGHTS = 1
    DEPTHS = 2
    STATES = 3
    SAMPLING = 4


def derive_seed(seed: int, stream: Stream, *place: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(stream, *place)).generate_state(1, np.uint64)[0] >> 1)
