"""How a run stands, read from its folder by another process. It imports no torch, and takes no lock."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hive_mega.paths import DIVERGED, FINISHED, METRICS, PROGRESS

TAIL_BYTES = 2**20


class Outlook(NamedTuple):
    """What a job leaves in PROGRESS."""

    steps: int
    seconds_left: float | None
    patience: float  # Seconds without a step after which it must have been killed; 0 once it has ended.


def read_status(run: Path) -> dict[str, Any]:
    newest, outlook = _newest_metrics(run / METRICS), None
    with suppress(FileNotFoundError, ValueError, TypeError):
        outlook = Outlook(**json.loads((run / PROGRESS).read_bytes()))
    if (run / FINISHED).exists():
        state = "finished"
    elif (run / DIVERGED).exists():
        state = "diverged"
    elif outlook and outlook.patience:
        silence = time.time() - (run / PROGRESS).stat().st_mtime
        state = "training" if silence < outlook.patience else "silent"
    else:
        state = "stopped" if newest else "not started"
    return {
        "run": str(run),
        "state": state,
        "step": newest.get("step"),
        "steps": outlook and outlook.steps,
        "loss": newest.get("loss"),
        "tokens_per_s": newest.get("tokens_per_s"),
        "seconds_left": outlook.seconds_left if outlook and state not in ("finished", "diverged") else None,
    }


def is_run(folder: Path) -> bool:
    return (folder / "run.json").exists()


def _newest_metrics(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - TAIL_BYTES))
        for line in reversed(file.readlines()):
            with suppress(ValueError):  # The job may be writing the last one.
                return json.loads(line)
    return {}
