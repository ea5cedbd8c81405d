"""Ways to look into a validation pass, or to take something away from it. All its samples have one depth."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hive_mega.model.hive import HiveModel
from hive_mega.model.settling import norm_diff
from hive_mega.planning.micro_batch import MicroBatch


class Probe:
    """This one changes nothing. Each method is called on the ranks that compute that value."""

    def cue(self, tap: int, cue: Tensor) -> Tensor:
        return cue

    def state(self, batch: MicroBatch, round: int, state: Tensor) -> Tensor:
        """As it enters that round."""
        return state

    def scored(self, batch: MicroBatch, hidden: Tensor) -> None:
        """Is shown what the vocabulary scores."""


@dataclass
class WithoutCue(Probe):
    tap: int

    def cue(self, tap: int, cue: Tensor) -> Tensor:
        return torch.zeros_like(cue) if tap == self.tap else cue


@dataclass
class WithoutState(Probe):
    """The last iteration starts from s_0."""

    _first: dict[MicroBatch, Tensor] = field(default_factory=dict)

    def state(self, batch: MicroBatch, round: int, state: Tensor) -> Tensor:
        self._first.setdefault(batch, state)
        return self._first.pop(batch) if round == batch.rounds - 1 else state


@dataclass
class Settling(Probe):
    """For each state from s_1 on: its tokens, and the sums of their change and of their size."""

    model: HiveModel
    sums: dict[int, Tensor] = field(default_factory=lambda: defaultdict(int))  # type: ignore[arg-type]
    _previous: dict[MicroBatch, Tensor] = field(default_factory=dict)

    def state(self, batch: MicroBatch, round: int, state: Tensor) -> Tensor:
        felt = self.model.felt(state)
        if round:
            change, size = norm_diff(felt, self._previous.pop(batch)), state.float().square().mean(-1).sqrt()
            self.sums[round] += torch.stack([torch.ones_like(size), change, size]).sum(-1)
        if round < batch.rounds - 1:
            self._previous[batch] = felt
        return state


@dataclass
class Choices(Probe):
    """The likeliest token at each supervised place, by the sample's slot."""

    model: HiveModel
    tokens: dict[int, list[int]] = field(default_factory=dict)

    def scored(self, batch: MicroBatch, hidden: Tensor) -> None:
        chosen = self.model.scorer.likeliest(hidden).split([member.supervised for member in batch.members])
        self.tokens |= {
            member.slot: each.tolist() for member, each in zip(batch.members, chosen, strict=True)
        }
