"""Wavefront decoding: one pass of the core advances all tokens in flight, each at its own iteration.

A sequence's newest token drafts its successor from a shallow state, and the draft enters the loop. Its
oldest gives the true successor at full depth. Where the two differ, all that followed is dropped. A token's
keys depend only on the tokens up to it, so the result is plain decoding's, which is a wavefront of width 1.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hive_mega.generate.batch import Batch
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.pacing import Pacing
from hive_mega.generate.passes import Draft, Passes, Token

# From tokens and their hidden states to their successors. The first so many are final; the others are drafts.
Pick = Callable[[Sequence[Token], Tensor, int], list[int]]


class Successor(NamedTuple):
    sequence: int
    id: int
    depth: int  # Of the token that gave it.
    was_drafted: bool | None = None  # None if no draft was made.


class Wavefront:
    def __init__(self, batch: Batch, decoding: Decoding, pick: Pick, stop_ids: Collection[int]) -> None:
        self._batch, self._pick, self._stop_ids = batch, pick, stop_ids
        self._depth, self._threshold = decoding.depth_for(batch.model.config), decoding.exit_threshold
        self._pacing = Pacing(batch.model, decoding.wavefront)
        self._lengths = list(batch.lengths)
        self._flights: dict[int, deque[Token]] = {}  # By sequence, oldest first.

    def start(self) -> list[Successor]:
        """Each prompt's first token."""
        hidden, depths = self._batch.prefill(self._depth, self._threshold)
        prompts = enumerate(prompt.input_ids for prompt in self._batch.prompts)
        last = [Token(sequence, int(ids[-1]), len(ids) - 1) for sequence, ids in prompts]
        ids = self._pick(last, hidden[torch.from_numpy(np.cumsum(self._lengths) - 1)], len(last))
        return [*map(Successor, range(len(last)), ids, depths)]

    def advance(self, newest: Sequence[Successor], ended: Collection[int]) -> list[Successor]:
        """From the tokens that some sequences have just got, the next of some. Empty once all end."""
        for successor in newest:
            self._pacing.note_depth(successor.depth)
            if successor.sequence in ended:
                self._flights.pop(successor.sequence, None)
            else:
                self._follow(successor)
        found: list[Successor] = []
        while self._flights and not found:
            found = self._round()
        return found

    @cached_property
    def _passes(self) -> Passes:
        """Answers of one token need none, and have no cache."""
        return Passes(self._batch)

    def _follow(self, successor: Successor) -> None:
        sequence = successor.sequence
        if not (successor.was_drafted and self._flights[sequence]):
            self._flights[sequence] = deque([Token(sequence, successor.id, self._lengths[sequence])])
        self._lengths[sequence] += 1

    def _round(self) -> list[Successor]:
        flights = self._flights.values()
        tokens = [token for flight in flights for token in flight]
        if entering := [token for token in tokens if not token.done]:
            self._passes.enter(entering)
        width, stride = self._pacing.choose(len(flights), max(token.position for token in tokens))
        self._passes.loop(tokens, stride if width > 1 else self._depth, self._depth, self._threshold)

        oldest = [flight.popleft() for flight in flights if flight[0].has_left]
        drafting = [
            flight[-1] for flight in flights if 0 < len(flight) < width and self._may_draft(flight[-1])
        ]
        if not (read := oldest + drafting):
            return []
        ids = self._pick(read, self._passes.read_out(read), len(oldest))
        for token, draft in zip(drafting, ids[len(oldest) :], strict=True):
            token.draft = Draft(draft, width)
            if draft not in self._stop_ids:
                self._flights[token.sequence].append(Token(token.sequence, draft, token.position + 1))
        return [*map(self._verified, oldest, ids)]

    def _may_draft(self, token: Token) -> bool:
        first, end = self._batch.first_slots[token.sequence : token.sequence + 2]
        return not token.draft and first + token.position + 1 < end

    def _verified(self, token: Token, successor: int) -> Successor:
        draft = token.draft
        was_drafted = None if draft is None else draft.id == successor
        self._pacing.note_token(len(self._flights), draft.width if draft else 1, bool(was_drafted))
        return Successor(token.sequence, successor, token.done, was_drafted)
