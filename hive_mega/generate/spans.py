"""The tokens that pass the blocks together: whole prompts, or one new token of each sequence."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hive_mega.config import BackboneConfig
from hive_mega.generate.kv_cache import KVCache, PromptContext, StepContext
from hive_mega.model.blocks import Blocks, PackedContext, rotation_at


class Run(NamedTuple):
    """One sequence's new tokens."""

    sequence: int
    ids: np.ndarray
    row: int  # Where they start among all the batch's new tokens,
    position: int  # in their sequence,
    slot: int  # and in the cache.


class Span(Protocol):
    """Indices of `rows` and `computed` count the batch's new tokens, so they outlast any one span."""

    rows: Tensor
    computed: Tensor  # Those of `rows` that pass the blocks.
    spread: Tensor  # For each of `rows`, which of `computed` stands for it.

    def run(self, blocks: Blocks, x: Tensor, stores: Sequence[Tensor], iteration: int = 0) -> Tensor: ...


@dataclass(frozen=True)
class Spans:
    """Makes the spans of one batch."""

    config: BackboneConfig
    cache: KVCache | None
    device: torch.device

    def of(self, runs: Sequence[Run], kin: Sequence[Hashable]) -> Span:
        """Prompts of equal `kin` compute the same for as long as their ids agree."""
        return StepSpan(self, runs) if runs[0].position else PromptSpan(self, runs, kin)

    def count_up(self, runs: Sequence[Run], field: str) -> Tensor:
        """Each token's row, position or slot."""
        counts = [getattr(run, field) + np.arange(len(run.ids)) for run in runs]
        return torch.as_tensor(np.concatenate(counts), device=self.device)


class PromptSpan:
    def __init__(self, spans: Spans, runs: Sequence[Run], kin: Sequence[Hashable]) -> None:
        on_device = partial(torch.as_tensor, device=spans.device)
        bounds = np.cumsum([0, *(len(run.ids) for run in runs)], dtype=np.int32)
        distinct, spread = np.unique(_stand_ins(runs, kin, bounds), return_inverse=True)
        self.distinct, self.spread = on_device(distinct), on_device(spread)
        self.rows, self.slots = spans.count_up(runs, "row"), spans.count_up(runs, "slot")
        self.computed = self.rows[self.distinct]
        rotation = rotation_at(spans.count_up(runs, "position")[self.distinct], spans.config)
        self.packed = PackedContext(rotation, on_device(bounds), spans.config.context)
        self.cache = spans.cache

    def run(self, blocks: Blocks, x: Tensor, stores: Sequence[Tensor], iteration: int = 0) -> Tensor:
        entries = self.cache.entries(self.slots, iteration) if self.cache else None
        for block, store in zip_longest(blocks, stores):
            x = block(x, PromptContext(self.packed, self.distinct, self.spread, store, entries))
        return x


class StepSpan:
    def __init__(self, spans: Spans, runs: Sequence[Run]) -> None:
        assert spans.cache is not None, "the batch has no room for new tokens"
        self.cache = spans.cache
        self.rows = self.computed = spans.count_up(runs, "row")
        self.spread = torch.arange(len(runs), device=spans.device)
        positions, slots = spans.count_up(runs, "position"), spans.count_up(runs, "slot")
        self.rotation = rotation_at(positions, spans.config)
        ahead = torch.arange(max(run.position for run in runs) + 1, device=spans.device) - positions[:, None]
        self.history = slots[:, None] + ahead.clamp(max=0)
        self.visible = ahead <= 0

    def run(self, blocks: Blocks, x: Tensor, stores: Sequence[Tensor], iteration: int = 0) -> Tensor:
        entries = self.cache.entries(self.history, iteration)
        for block, store in zip(blocks, stores, strict=True):
            x = block(x, StepContext(self.rotation, store, entries, self.visible))
        return x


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
