"""What a stage takes on its best layout: time, memory and disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hive_mega.config import Config, config_from, settings_of
from hive_mega.job.planner import planner_for
from hive_mega.planning.hardware import Hardware
from hive_mega.planning.layout import Layout
from hive_mega.predict.ranking import Candidate, Samples, rank_layouts

# Each spares more memory than the one before.
SAVINGS: list[dict[str, Any]] = [
    {"train.recompute": "selective"},
    {"train.recompute": "full"},
    {"train.offload": True},
    {"train.offload": True, "train.recompute": "selective"},
    {"train.offload": True, "train.recompute": "full"},
]


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    savings: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        layout = self.candidate.prediction.layout
        return {"parallel.tensor": layout.tensor, "parallel.pipeline": layout.stages} | self.savings


def best_choice(
    config: Config, ranked: list[Candidate], corpus: Samples, hardware: Hardware, given: set[str]
) -> Choice:
    """The fastest that fits, with any saving of memory that `given` leaves open. Else the smallest."""
    choices = [*_choices(config, ranked, corpus, hardware, given)]
    if fitting := [each for each in choices if each.candidate.fits]:
        return min(fitting, key=lambda each: each.candidate.seconds_to_finish)
    return min(choices, key=lambda each: each.candidate.prediction.memory_bytes)


def _choices(
    config: Config, ranked: list[Candidate], corpus: Samples, hardware: Hardware, given: set[str]
) -> Iterator[Choice]:
    """A saving costs time, so it is tried only on layouts that are faster than all that fit."""
    yield from (Choice(each, {}) for each in ranked)
    best = min((each.seconds_to_finish for each in ranked if each.fits), default=float("inf"))
    layouts = [each.prediction.layout for each in ranked if each.seconds_to_finish < best]
    for savings in SAVINGS:
        is_possible = not ("train.offload" in savings and config.train.optimizer == "apex")
        if layouts and is_possible and given.isdisjoint(savings):
            saving = config_from(settings_of(config) | savings)
            yield from (Choice(each, savings) for each in rank_layouts(saving, corpus, layouts, hardware))


def checkpoint_bytes(config: Config, hardware: Hardware) -> tuple[float, float]:
    """What the run keeps, and its most: an old checkpoint goes only once the new one is whole."""
    if not config.checkpoint.saves:
        return 0, 0
    whole = config_from(settings_of(config) | {"parallel.placement": "ring"})
    [weights] = planner_for(whole, Layout(), hardware).weights
    each, frozen = 12 * weights.trained - 4 * weights.muon_elements, 4 * (weights.elements - weights.trained)
    kept = frozen + each * (config.checkpoint.keep + config.checkpoint.keep_best)
    return kept, kept + each
