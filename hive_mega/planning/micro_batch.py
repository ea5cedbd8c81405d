"""A micro-batch: samples packed end to end, deepest first, that finish their loops together.

The loop has as many rounds as the deepest sample has iterations. A shallower sample joins at a later
round, so the active samples are always a prefix, and the gradient window is the same last rounds for all.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

from hive_mega.config import cue_taps


class Member(NamedTuple):
    """A sample, as far as planning knows it."""

    slot: int  # Its place in the step's global batch.
    sample_id: int
    depth: int
    tokens: int
    supervised: int
    tiles: int


class Cue(NamedTuple):
    """One tap's cue for neighbouring samples of one depth, entering at one round."""

    tap: int
    round: int
    tiles: range
    samples: int
    trains: bool  # Whether it is there in a round that carries gradient.
    last_round: int  # A persistent cue stays until the next one, which includes it, takes over.


@dataclass(frozen=True)
class MicroBatch:
    members: tuple[Member, ...]
    taps: int
    grad_window: int
    persistent: bool = False

    @property
    def rounds(self) -> int:
        return self.members[0].depth

    @property
    def tokens(self) -> int:
        return self.bounds[-1]

    @property
    def tiles(self) -> int:
        return sum(member.tiles for member in self.members)

    @property
    def supervised(self) -> int:
        return sum(member.supervised for member in self.members)

    @cached_property
    def bounds(self) -> list[int]:
        """Where each sample's tokens start, and where the last one's end."""
        return [0, *accumulate(member.tokens for member in self.members)]

    def active(self, round: int) -> int:
        """How many samples have joined the loop by this round."""
        return sum(member.depth >= self.rounds - round for member in self.members)

    def carries_gradient(self, round: int) -> bool:
        return round >= self.rounds - self.grad_window

    @cached_property
    def cues(self) -> list[Cue]:
        """Ordered by tap, so that each merger runs over all its tiles at once."""
        cues, first_tile = [], 0
        for depth, group in groupby(self.members, key=lambda member: member.depth):
            tile_counts = [member.tiles for member in group if member.tiles]
            tiles = range(first_tile, first_tile + sum(tile_counts))
            first_tile = tiles.stop
            taps = cue_taps(depth, self.taps if tiles else 0)
            for round, tap in enumerate(taps, self.rounds - depth):
                last = self.rounds - 1 if self.persistent and tap == taps[-1] else round
                trains = self.persistent or self.carries_gradient(round)
                cues.append(Cue(tap, round, tiles, len(tile_counts), trains, last))
        return sorted(cues, key=lambda cue: cue.tap)
