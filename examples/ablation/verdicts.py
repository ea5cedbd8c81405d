"""What counts as support for each of the paper's claims."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from design import FLAT, HIVE, LOOPED, UNROLLED, Arm
from outcomes import ALL, Outcome, Outcomes

POINTS = 10  # Of accuracy: over twice the standard error of a difference on 300 questions.
PLATEAU_POINTS = 5
PROBE_POINTS = 50
ITERATIONS = 1
LEAST_SEEDS = 3

Verdict = Literal["supported", "contradicted", "undecided"]


class Gain(NamedTuple):
    title: str
    by_seed: list[float]
    needed: float

    @property
    def always(self) -> bool:
        return min(self.by_seed) >= self.needed

    @property
    def never(self) -> bool:
        return max(self.by_seed) < self.needed


@dataclass(frozen=True)
class Claim:
    title: str
    gains: list[Gain]
    control: Gain | None  # Shows that the task leaves room for a gain.
    favoured: Sequence[Outcome]
    rivals: Sequence[Outcome]

    def verdict(self) -> tuple[Verdict, str]:
        """With its reason. The side that loses must have stopped learning."""
        if len(self.favoured) < LEAST_SEEDS:
            return "undecided", f"it takes {LEAST_SEEDS} seeds"
        if all(gain.always for gain in self.gains):
            if _still_learn(self.rivals):
                return "undecided", "every seed gains, but over a model that was still learning"
            return "supported", "every seed gains"
        if not any(gain.never for gain in self.gains):
            return "undecided", "the seeds disagree"
        if not (self.control and self.control.always):
            return "undecided", "no seed gains, but no control shows that one could"
        if _still_learn(self.favoured):
            return "undecided", "no seed gains, but the model was still learning"
        if any(seed.accuracy[ALL][seed.depth] - seed.blind_accuracy < POINTS for seed in self.favoured):
            return "undecided", "no seed gains, but the model had not begun to use the image"
        return "contradicted", "no seed gains, though the control shows that one could"


def recurrence_claims(outcomes: Outcomes) -> list[Claim]:
    looped, flat, longer = (outcomes[arm.name] for arm in (Arm(LOOPED), Arm(FLAT), Arm(FLAT, LOOPED)))
    control = _gain("`unrolled` over `depth-1`", outcomes[UNROLLED], flat)
    deeper = [seed.decisive[seed.depth] - seed.decisive[1] for seed in looped]
    return [
        Claim("Recurrence helps", _fair_gains(looped, flat, longer), control, looped, flat + longer),
        Claim("Accuracy rises with test depth", [Gain("over depth 1", deeper, POINTS)], control, looped, []),
    ]


def cue_claims(outcomes: Outcomes, probes: dict[str, float] | None) -> list[Claim]:
    """`probes` has what a probe reads from each tap, in the order of the blocks."""
    hive, plain, longer = (outcomes[arm.name] for arm in (Arm(HIVE), Arm(LOOPED), Arm(LOOPED, HIVE)))
    read = [*(probes or {}).values()]
    lost = (
        Gain("a probe of the first tap over the last", [read[0] - read[-1]], PROBE_POINTS) if read else None
    )
    sooner = Gain("iterations saved", _differences(plain, hive, _exit_depth), ITERATIONS)
    cues = len(hive[0].merger_samples[3])
    room = Gain(
        "iterations of `no-cues` past the last cue", [_exit_depth(s) - cues for s in plain], ITERATIONS + 1
    )
    return [
        Claim("Cues help", _fair_gains(hive, plain, longer), lost, hive, plain + longer),
        Claim("Cues make the state settle sooner", [sooner], room, hive, plain),
    ]


def _fair_gains(favoured: list[Outcome], rival: list[Outcome], longer: list[Outcome]) -> list[Gain]:
    return [_gain("at equal steps", favoured, rival), _gain("at equal arithmetic", favoured, longer)]


def _gain(title: str, favoured: list[Outcome], rival: list[Outcome]) -> Gain:
    return Gain(title, _differences(favoured, rival, lambda seed: seed.decisive[seed.depth]), POINTS)


def _differences(first: list[Outcome], second: list[Outcome], of: Callable[[Outcome], float]) -> list[float]:
    return [of(a) - of(b) for a, b in zip(first, second, strict=True)]


def _exit_depth(seed: Outcome) -> float:
    assert seed.early_exit, "it has a loop"
    return seed.early_exit["mean_exit_depth"]


def _still_learn(seeds: Sequence[Outcome]) -> bool:
    return any(seed.climb >= PLATEAU_POINTS for seed in seeds)
