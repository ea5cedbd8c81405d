"""The model's steps for single tokens that follow a cached prompt. Each may be at its own iteration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hive_mega.generate.batch import Batch
from hive_mega.generate.kv_cache import KVCache, StepContext
from hive_mega.kernels.replay import Replayed
from hive_mega.kernels.resident import treats_tokens_alone
from hive_mega.model.contexts import Contexts
from hive_mega.model.hive import HiveModel

SHORTEST_HISTORY = 128  # In a CUDA graph.


class Draft(NamedTuple):
    id: int
    width: int  # Of the wavefront, when it was made.


@dataclass
class Token:
    sequence: int
    id: int
    position: int
    done: int = 0  # Iterations.
    has_left: bool = False
    draft: Draft | None = None  # Of its successor.


@dataclass(frozen=True)
class _Steps:
    """Each takes a table of ids, positions, slots and iterations, and keeps its results by slot."""

    model: HiveModel
    cache: KVCache
    initial_states: Tensor
    rotations: Tensor
    drives: Tensor
    states: Tensor
    hidden: Tensor

    def enter(self, table: Tensor, history: int) -> None:
        ids, positions, slots, _ = table
        self.cache.forget_exits(slots)
        embedded = self.model.embed(ids, None, self._contexts(self.cache.prelude, table, history, 0))
        self.drives[slots], self.states[slots] = self.model.drive(embedded), self.initial_states[positions]

    def iterate(self, table: Tensor, history: int) -> None:
        _, _, slots, iterations = table
        contexts = self._contexts(self.cache.core, table, history, iterations[:, None])
        self.states[slots] = self.model.iterate(self.states[slots], self.drives[slots], (), contexts)
        iterations += 1

    def read_out(self, table: Tensor, history: int) -> None:
        slots, contexts = table[2], self._contexts(self.cache.coda, table, history, 0)
        self.hidden[slots] = self.model.read_out(self.states[slots], contexts)

    def _contexts(
        self, stores: list[Tensor], table: Tensor, history: int, iteration: Tensor | int
    ) -> Contexts:
        _, positions, slots, _ = table
        ahead = torch.arange(history, device=table.device) - positions[:, None]
        entries = self.cache.entries(slots[:, None] + ahead.clamp(max=0), iteration)
        rotation, visible = self.rotations[positions], ahead <= 0
        return (StepContext(rotation, store, entries, visible) for store in stores)


class Passes:
    """A token passes with, or after, all that precede it in its sequence."""

    def __init__(self, batch: Batch) -> None:
        assert batch.cache is not None, "the batch has no room for new tokens"
        model, like, slots = batch.model, batch.initial_states, batch.first_slots[-1]
        rotations = model.backbone.rotation(torch.arange(min(slots, len(like)), device=like.device))
        self._batch, self._device = batch, like.device
        self._steps = _Steps(model, batch.cache, like, rotations, *like.new_empty(3, slots, like.shape[1]))
        self._replays = like.is_cuda and _can_be_replayed(model)
        self._graphs: dict[tuple[str, int, int], tuple[Tensor, Replayed]] = {}

    def enter(self, tokens: Sequence[Token]) -> None:
        self._run(self._steps.enter, tokens)

    def loop(self, tokens: Sequence[Token], most: int, depth: int, threshold: float | None) -> None:
        """Up to `most` iterations each. A token leaves at `depth`, or once it has settled."""
        steps = self._steps
        while most and (tokens := [token for token in tokens if not token.has_left]):
            times = 1 if threshold else min(most, depth - max(token.done for token in tokens))
            previous = steps.states[self._slots(tokens)] if threshold else None
            slots = self._run(steps.iterate, tokens, times)
            most -= times
            for token in tokens:
                token.done += times
                token.has_left = token.done == depth
            if threshold and previous is not None:
                signs = self._batch.signs_of_settling(steps.states[slots], previous).tolist()
                for token, sign in zip(tokens, signs, strict=True):
                    token.has_left |= self._batch.has_settled(token.sequence, token.done, threshold, *sign)
            if early := [token for token in tokens if token.has_left and token.done < steps.cache.depth]:
                steps.cache.note_exits(self._slots(early), slots.new_tensor([each.done for each in early]))

    def read_out(self, tokens: Sequence[Token]) -> Tensor:
        """What the vocabulary scores. A token's coda keys are those of its latest read-out."""
        return self._steps.hidden[self._run(self._steps.read_out, tokens)]

    def _slot(self, token: Token) -> int:
        return self._batch.first_slots[token.sequence] + token.position

    def _slots(self, tokens: Sequence[Token]) -> Tensor:
        return torch.tensor([*map(self._slot, tokens)], device=self._device)

    def _run(self, step: Callable[[Tensor, int], None], tokens: Sequence[Token], times: int = 1) -> Tensor:
        """Returns the tokens' slots."""
        rows = [(token.id, token.position, self._slot(token), token.done) for token in tokens]
        history = max(token.position for token in tokens) + 1
        work: Callable[[], None]
        if self._replays:
            rows += rows[-1:] * (_padded(len(rows)) - len(rows))  # A repeated row only repeats its writes.
            table, work = self._graph(step, len(rows), _padded(max(history, SHORTEST_HISTORY)))
            table.copy_(torch.tensor([*zip(*rows, strict=True)]), non_blocking=True)
        else:
            table = torch.tensor([*zip(*rows, strict=True)], device=self._device)
            work = partial(step, table, history)
        for _ in range(times):
            work()
        return table[2, : len(tokens)]

    def _graph(self, step: Callable[[Tensor, int], None], rows: int, history: int) -> tuple[Tensor, Replayed]:
        if (key := (step.__name__, rows, history)) not in self._graphs:
            table = torch.empty(4, rows, dtype=torch.int64, device=self._device)
            self._graphs[key] = table, Replayed(partial(step, table, history), self._device)
        return self._graphs[key]


def _padded(size: int) -> int:
    """To 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, so that few graphs serve all sizes."""
    power = 1 << (size - 1).bit_length()
    return 3 * power // 4 if 8 < size <= 3 * power // 4 else power


def _can_be_replayed(model: HiveModel) -> bool:
    """A replay runs no Python, which a user's rule or hook may count on."""
    modules = (each for part in model.children() if part is not model.vision for each in part.modules())
    is_hooked = any(module._forward_hooks or module._forward_pre_hooks for module in modules)
    return model.rule is None and not is_hooked and treats_tokens_alone(model)
