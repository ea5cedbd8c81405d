"""The models that are compared, the tasks, and the sizes. `verdicts.py` has what counts as support."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hive_mega.config import Config
from hive_mega.demo.chains import SMALL_CHAINS, SMALL_TILES, Chains

Settings = dict[str, Any]

FLAT, UNROLLED, LOOPED, HIVE = "depth-1", "unrolled", "no-cues", "HIVE"
CHAINS, DETAILS, OWN = "chains", "details", "own"
# A rate that stays level shows a plateau; under a falling one every run ends flat.
TRAINING = {"train.optimizer": "muon", "train.schedule": "wsd", "depth.ramp": 0, "model.vision.cues": "once"}


class Arm(NamedTuple):
    model: str
    matches: str | None = None  # It takes more steps, up to the arithmetic of this model.

    @property
    def name(self) -> str:
        return f"{self.model}-longer" if self.matches else self.model


RECURRENCE = (Arm(UNROLLED), Arm(LOOPED), Arm(FLAT), Arm(FLAT, matches=LOOPED))
CUES = (Arm(HIVE), Arm(LOOPED), Arm(LOOPED, matches=HIVE))
ARMS = {CHAINS: RECURRENCE, DETAILS: CUES, OWN: tuple(dict.fromkeys(CUES + RECURRENCE))}


def model_settings(model: str, looped: Config) -> Settings:
    """What sets it apart from HIVE. An adapter that starts as the identity hinders a model without a loop."""
    if model in (HIVE, LOOPED):
        return {} if model == HIVE else {"model.vision.taps": []}
    blocks = looped.model.backbone.core_blocks * (looped.usual_depth if model == UNROLLED else 1)
    flat = {"depth.fixed": 1, "depth.least": 1, "model.fresh_adapter": "random", "model.vision.taps": []}
    return flat | {"model.backbone.core_blocks": blocks}


@dataclass(frozen=True)
class Size:
    recipe: str
    batch: int
    steps: dict[str, tuple[int, ...]]  # By task, of each stage.
    test_depths: tuple[int, ...]
    exit_limit: int
    chains: Chains
    settings: Settings
    # These fit the model to the scenes, so a user's data goes without.
    scene_settings: Settings = field(default_factory=dict)


SIZES = {
    "cpu": Size(
        recipe="tiny",
        batch=32,
        steps={CHAINS: (20, 400, 2000), DETAILS: (20, 300, 500), OWN: (20, 700, 1100)},
        test_depths=(1, 2, 3, 4, 8, 16),
        exit_limit=32,
        chains=SMALL_CHAINS,
        settings={"train.lr": 1.5e-3, "model.fresh_adapter": "identity", "depth.least": 3},
        scene_settings=SMALL_TILES | {"model.backbone.core_blocks": 1},
    ),
    "gpu": Size(
        recipe=str(Path(__file__).parents[1] / "from_scratch.yaml"),
        batch=64,
        steps={CHAINS: (200, 2000, 8000), DETAILS: (200, 1000, 2000), OWN: (200, 2000, 4000)},
        test_depths=(1, 2, 4, 8, 16, 32),
        exit_limit=64,
        chains=Chains(
            cell=56,
            dot=10,
            tested=(6, 4, 2),
            trained=((2, 2, 2, 2), (3, 3, 2, 2), (4, 3, 3, 2), (4, 4, 4), (5, 4, 3), *3 * [(6, 4, 2)]),
        ),
        settings={"model.fresh_adapter": "identity", "depth.least": 3},
        scene_settings={"model.backbone.prelude_blocks": 1, "model.backbone.core_blocks": 1},
    ),
}
