"""What is compared, and at which sizes."""

from dataclasses import dataclass
from pathlib import Path

from chains import Chains

BASELINE = "depth-1"
VARIANTS = {
    BASELINE: ("depth.fixed=1", "model.vision.taps=[]"),
    "no-cues": ("model.vision.taps=[]",),
    "HIVE": (),
}


@dataclass(frozen=True)
class Size:
    recipe: str
    batch: int
    steps: tuple[int, ...]  # Of each stage.
    test_depths: tuple[int, ...]
    exit_limit: int
    chains: Chains
    chain_settings: tuple[str, ...] = ()  # They fit the model to the scenes, so a user's data goes without.


SIZES = {
    "cpu": Size(
        recipe="tiny",
        batch=16,
        steps=(50, 1400, 2200),
        test_depths=(1, 2, 3, 4, 8, 16),
        exit_limit=32,
        chains=Chains(
            cell=16,
            dot=6,
            tested=(4, 3, 2),
            trained=((2, 2), (3, 2), (3, 3), (4, 2), (4, 3), (4, 4), (3, 3, 3), (4, 4, 1), *2 * [(4, 3, 2)]),
        ),
        chain_settings=("model.vision.tile_size=48", "model.vision.mean=[0.5,0.5,0.5]"),
    ),
    "gpu": Size(
        recipe=str(Path(__file__).parents[1] / "from_scratch.yaml"),
        batch=64,
        steps=(200, 2000, 4000),
        test_depths=(1, 2, 4, 9, 16, 32),
        exit_limit=64,
        chains=Chains(
            cell=56,
            dot=10,
            tested=(6, 4, 2),
            trained=((2, 2), (3, 2), (4, 3), (5, 4), (6, 6), (4, 4, 4), (5, 4, 3), *2 * [(6, 4, 2)]),
        ),
    ),
}
