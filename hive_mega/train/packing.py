"""A micro-batch's samples as the tensors that its segments read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hive_mega.data.encoding.sample import Sample


class PackedTensors(NamedTuple):
    input_ids: Tensor
    positions: Tensor  # Of each token in its own sample.
    bounds: Tensor
    tiles: Tensor
    image_rows: Tensor
    scored_rows: Tensor  # The tokens whose successor is supervised.
    targets: Tensor
    scored_samples: Tensor  # The sample of each target.

    def to(self, device: torch.device) -> "PackedTensors":
        """All but the bounds."""
        return PackedTensors(
            *(each if each is self.bounds else each.to(device, non_blocking=True) for each in self)
        )


def pack_samples(samples: Sequence[Sample], image_token: int | None) -> PackedTensors:
    lengths = [len(sample.input_ids) for sample in samples]
    input_ids = np.concatenate([sample.input_ids for sample in samples]).astype(np.int64)
    positions = np.concatenate([np.arange(length) for length in lengths])
    target_rows = np.flatnonzero(np.concatenate([sample.supervised for sample in samples]) & (positions > 0))
    columns = (
        input_ids,
        positions,
        np.cumsum([0, *lengths], dtype=np.int32),
        np.concatenate([sample.tiles for sample in samples]),
        np.flatnonzero(input_ids == image_token),
        target_rows - 1,
        input_ids[target_rows],
        np.repeat(np.arange(len(samples)), lengths)[target_rows],
    )
    return PackedTensors(*map(torch.from_numpy, columns))
