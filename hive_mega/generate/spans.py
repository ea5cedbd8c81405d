"""The tokens that pass the blocks together: whole prompts, or one new token of each sequence."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hive_mega.generate.kv_cache import KVCache, PromptContext, StepContext
from hive_mega.model.backbones import Backbone
from hive_mega.model.contexts import Contexts, PackedContext
from hive_mega.model.hive import Placed

# Attention launches work for the longest prompt that it is told of, and a new length compiles anew.
USUAL_LONGEST = 4096


class Run(NamedTuple):
    """One sequence's new tokens."""

    sequence: int
    ids: np.ndarray
    row: int  # Where they start among all the batch's new tokens,
    position: int  # in their sequence,
    slot: int  # and in the cache.


@dataclass(frozen=True)
class Spans:
    """Makes the spans of one batch."""

    backbone: Backbone
    cache: KVCache | None
    device: torch.device

    def of(self, runs: Sequence[Run], kin: Sequence[Hashable]) -> "Span":
        """Prompts of equal `kin` compute the same for as long as their ids agree."""
        return StepSpan(self, runs) if runs[0].position else PromptSpan(self, runs, kin)

    def count_up(self, runs: Sequence[Run], field: str) -> Tensor:
        return torch.as_tensor(_count_up(runs, field), device=self.device)


class Span(ABC):
    """Indices of `rows` and `computed` count the batch's new tokens, so they outlast any one span."""

    rows: Tensor
    computed: Tensor  # Those of `rows` that pass the blocks.
    spread: Tensor  # For each of `rows`, which of `computed` stands for it.
    _computed: np.ndarray

    @abstractmethod
    def contexts(self, stores: Iterable[Tensor], iteration: int = 0) -> Contexts: ...

    def place(self, rows: np.ndarray, values: Tensor) -> Placed:
        """From values for some of the batch's new tokens, those for the tokens that pass."""
        _, own, given = np.intersect1d(self._computed, rows, assume_unique=True, return_indices=True)
        return Placed(torch.as_tensor(own, device=values.device), values[torch.from_numpy(given)])


class PromptSpan(Span):
    def __init__(self, spans: Spans, runs: Sequence[Run], kin: Sequence[Hashable]) -> None:
        on_device = partial(torch.as_tensor, device=spans.device)
        bounds = np.cumsum([0, *(len(run.ids) for run in runs)], dtype=np.int32)
        distinct, spread = np.unique(_stand_ins(runs, kin, bounds), return_inverse=True)
        self.distinct, self.spread = on_device(distinct), on_device(spread)
        self.rows, self.slots = spans.count_up(runs, "row"), spans.count_up(runs, "slot")
        self._computed = _count_up(runs, "row")[distinct]
        self.computed = on_device(self._computed)
        rotation = spans.backbone.rotation(spans.count_up(runs, "position")[self.distinct])
        longest = max(USUAL_LONGEST, 2 ** (max(len(run.ids) for run in runs) - 1).bit_length())
        self.packed = PackedContext(rotation, on_device(bounds), longest)
        self.cache = spans.cache

    def contexts(self, stores: Iterable[Tensor], iteration: int = 0) -> Contexts:
        entries = self.cache.entries(self.slots, iteration) if self.cache else None
        context = partial(PromptContext, self.packed, self.distinct, self.spread, entries=entries)
        return map(context, stores) if self.cache else repeat(context(None))


class StepSpan(Span):
    def __init__(self, spans: Spans, runs: Sequence[Run]) -> None:
        assert spans.cache is not None, "the batch has no room for new tokens"
        self.cache = spans.cache
        self._computed = _count_up(runs, "row")
        self.rows = self.computed = torch.as_tensor(self._computed, device=spans.device)
        self.spread = torch.arange(len(runs), device=spans.device)
        positions, slots = spans.count_up(runs, "position"), spans.count_up(runs, "slot")
        self.rotation = spans.backbone.rotation(positions)
        ahead = torch.arange(max(run.position for run in runs) + 1, device=spans.device) - positions[:, None]
        self.history = slots[:, None] + ahead.clamp(max=0)
        self.visible = ahead <= 0

    def contexts(self, stores: Iterable[Tensor], iteration: int = 0) -> Contexts:
        entries = self.cache.entries(self.history, iteration)
        return (StepContext(self.rotation, store, entries, self.visible) for store in stores)


def _count_up(runs: Sequence[Run], field: str) -> np.ndarray:
    """Each token's row, position or slot."""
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
