"""The prompts that pass the blocks together."""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hive_mega.generate.kv_cache import KVCache, PromptContext
from hive_mega.model.backbones import Backbone
from hive_mega.model.contexts import Contexts, PackedContext
from hive_mega.model.hive import Placed

# Attention launches work for the longest prompt that it is told of, and a new length compiles anew.
USUAL_LONGEST = 4096


class Run(NamedTuple):
    """One prompt's tokens."""

    sequence: int
    ids: np.ndarray
    row: int  # Where they start among all the batch's prompts,
    slot: int  # and in the cache.


class Span:
    """Prompts of equal `kin` compute the same for as long as their ids agree.

    `rows` and `computed`, those of them that pass, count all the batch's tokens, so they outlast any one
    span. `spread` says which of `computed` stands for each of `rows`.
    """

    def __init__(
        self,
        backbone: Backbone,
        cache: KVCache | None,
        device: torch.device,
        runs: Sequence[Run],
        kin: Sequence[Hashable],
    ) -> None:
        on_device, lengths = partial(torch.as_tensor, device=device), [len(run.ids) for run in runs]
        bounds = np.cumsum([0, *lengths], dtype=np.int32)
        distinct, spread = np.unique(_stand_ins(runs, kin, bounds), return_inverse=True)
        rows, positions = count_up(runs, "row"), np.concatenate([*map(np.arange, lengths)])
        self.distinct, self.spread, self.positions = map(on_device, (distinct, spread, positions))
        self.rows, self.slots = on_device(rows), on_device(count_up(runs, "slot"))
        self._computed = rows[distinct]
        self.computed = on_device(self._computed)
        rotation = backbone.rotation(self.positions[self.distinct])
        longest = max(USUAL_LONGEST, 2 ** (max(lengths) - 1).bit_length())
        self.packed, self.cache = PackedContext(rotation, on_device(bounds), longest), cache

    def contexts(self, stores: Iterable[Tensor], iteration: int = 0) -> Contexts:
        entries = self.cache.entries(self.slots, iteration) if self.cache else None
        context = partial(PromptContext, self.packed, self.distinct, self.spread, entries=entries)
        return map(context, stores) if self.cache else repeat(context(None))

    def place(self, rows: np.ndarray, values: Tensor) -> Placed:
        """From values for some of the batch's tokens, those for the tokens that pass."""
        _, own, given = np.intersect1d(self._computed, rows, assume_unique=True, return_indices=True)
        return Placed(torch.as_tensor(own, device=values.device), values[torch.from_numpy(given)])


def count_up(runs: Sequence[Run], field: str) -> np.ndarray:
    """Each token's row or slot."""
    return np.concatenate([getattr(run, field) + np.arange(len(run.ids)) for run in runs])


def _stand_ins(runs: Sequence[Run], kin: Sequence[Hashable], bounds: np.ndarray) -> np.ndarray:
    """Each token's own index; in a beginning shared with the first prompt of its kin, that prompt's."""
    stand_ins = np.arange(bounds[-1])
    eldest: dict[Hashable, int] = {}
    for index, run in enumerate(runs):
        first = eldest.setdefault(kin[index], index)
        length = min(len(run.ids), len(runs[first].ids))
        shared = np.logical_and.accumulate(run.ids[:length] == runs[first].ids[:length]).sum()
        stand_ins[bounds[index] : bounds[index] + shared] = bounds[first] + np.arange(shared)
    return stand_ins
