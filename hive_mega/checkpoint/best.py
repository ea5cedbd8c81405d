"""The checkpoint with the least validation loss. It holds its score, and RUN/best leads to it."""

from contextlib import suppress
from pathlib import Path

from hive_mega.checkpoint.format import list_checkpoints
from hive_mega.config import Settings

BEST = "best"  # The link in a run's folder.
SCORE = "best.json"  # In a checkpoint that was the best when it was saved.


class Score(Settings):
    step: int
    loss: float
    measure: str  # Losses on other data, or at another depth, cannot be compared.

    def beats(self, other: "Score | None") -> bool:
        return other is None or other.measure != self.measure or self.loss < other.loss


def best_checkpoint(run: Path) -> Path | None:
    return max((each for each in list_checkpoints(run) if (each / SCORE).exists()), default=None)


def stored_score(run: Path) -> Score | None:
    """None too if it is damaged, so that a sound checkpoint takes its place."""
    with suppress(ValueError):
        if best := best_checkpoint(run):
            return Score.model_validate_json((best / SCORE).read_bytes())
    return None


def link_best(run: Path) -> None:
    """The link is relative, so that the run can move."""
    if best := best_checkpoint(run):
        fresh = run / f"{BEST}.partial"
        fresh.unlink(missing_ok=True)
        fresh.symlink_to(best.relative_to(run))
        fresh.replace(run / BEST)
