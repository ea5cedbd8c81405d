"""The models that are compared, the tasks, and the sizes. `verdicts.py` has what counts as support."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from hive_mega.config import Config
from hive_mega.demo.chains import SMALL_CHAINS, SMALL_TILES, Chains

Settings = dict[str, Any]

FLAT, UNROLLED, LOOPED, HIVE = "depth-1", "unrolled", "no-cues", "HIVE"
CHAINS, DETAILS, OWN = "chains", "details", "own"
# A rate that stays level shows a plateau; under a falling one every run ends flat.
TRAINING = {"train.optimizer": "muon", "train.schedule": "wsd", "depth.ramp": 0, "model.vision.cues": "once"}
# Blocks around the loop, or an encoder that learns, would follow the chains without it.
ONLY_THE_CORE = {f"model.backbone.{part}_blocks": int(part == "core") for part in ("prelude", "core", "coda")}
FROZEN_ENCODER = {"train.parts": "all_but_encoder"}
NARROW = {"model.backbone.width": 64, "model.backbone.heads": 4, "model.backbone.mlp_width": 128}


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
    """What sets it apart from HIVE."""
    if model in (HIVE, LOOPED):
        return {} if model == HIVE else {"model.vision.taps": []}
    blocks = looped.model.backbone.core_blocks * (looped.usual_depth if model == UNROLLED else 1)
    flat = {"depth.fixed": 1, "depth.least": 1, "model.vision.taps": []}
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
    chain_settings: Settings = field(default_factory=dict)


SIZES = {
    "cpu": Size(
        recipe="tiny",
        batch=32,
        steps={CHAINS: (10, 300, 2000), DETAILS: (10, 300, 600), OWN: (20, 700, 1100)},
        test_depths=(1, 2, 3, 4, 8, 16),
        exit_limit=32,
        # The tested chains are equally long, or their lengths would tell which end belongs to a start.
        chains=replace(
            SMALL_CHAINS,
            tested=(3, 3, 3),
            trained=((2, 2), (2, 2, 2), (2, 2, 2, 2), (3, 2), (3, 3), (3, 3, 2), *2 * [(3, 3, 3)]),
        ),
        settings={"train.lr": 1.5e-3},
        scene_settings=SMALL_TILES | ONLY_THE_CORE | NARROW | {"train.lr": 3e-3, "train.vision_lr_factor": 1},
        chain_settings=FROZEN_ENCODER | {"model.vision.blocks": 1, "model.vision.taps": [1]},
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
            tested=(4, 4, 4),
            trained=((2, 2), (2, 2, 2, 2), (3, 3), (3, 3, 3, 3), (4, 3, 2), (4, 4), *2 * [(4, 4, 4)]),
        ),
        settings={},
        scene_settings=ONLY_THE_CORE | {"train.vision_lr_factor": 1},
        chain_settings=FROZEN_ENCODER,
    ),
}
