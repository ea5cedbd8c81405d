"""A run's folder: its settings, who may write to it, and what may change when it resumes."""

import json
import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from hive_mega.config import Config, Settings, describe_differences, flatten
from hive_mega.errors import UserError
from hive_mega.files import locked, sync, write_atomically
from hive_mega.model.checkpoint import list_checkpoints

log = logging.getLogger(__name__)

SHAPE = ("model.backbone.", "model.vision.")
# These decide what a step computes, so a run that changed one would be another run.
IDENTITY = (*SHAPE, "depth.", "train.global_batch", "train.parts", "run.seed", "data.shuffle_window")


class RunState(Settings):
    id: str
    data: str  # The training set's fingerprint.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self._settings = path / "config.yaml"
        self._state = path / "run.json"
        self._finished = path / "finished"  # Holds the last step. Job scripts look for it.

    @property
    def state(self) -> RunState:
        try:
            return RunState.model_validate_json(self._state.read_bytes())
        except (OSError, ValueError):
            raise UserError(f"{self._state} is damaged or cannot be read") from None

    def model_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self._saved_settings().items() if key.startswith(SHAPE)}

    def check_continues(self, config: Config, data: str) -> None:
        """Refuse to write over another run, or over files that are not a run's."""
        if not self._state.exists():
            for path in (self.metrics, self._settings, self._finished, self.path / "checkpoints"):
                if path.exists():
                    raise UserError(
                        f"{self.path} is not a run, yet holds {path.name}; choose another run.dir"
                    )
            return
        if not self._took_a_step():
            return
        saved = self._saved_settings()
        identity = {key: value for key, value in saved.items() if key.startswith(IDENTITY)}
        differences = describe_differences(identity, _as_saved(config))
        if not differences and self.state.data != data:
            differences = (
                f"data is what {saved['data.train']} held then, and {config.data.train} holds other data"
            )
        if differences:
            raise UserError(f"{self.path} holds another run: its {differences}. Choose another run.dir")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """The system releases the claim however the process ends."""
        with ExitStack() as claim:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                claim.enter_context(locked(self.path / "lock", wait=False))
            except BlockingIOError:
                raise UserError(f"another job is writing to {self.path}") from None
            except OSError as error:
                raise UserError(f"cannot use {self.path} as run.dir: {error.strerror}") from None
            yield

    def finished_steps(self) -> int:
        """0 if the run has not finished."""
        return int(self._finished.read_bytes()) if self._finished.exists() else 0

    def reached_step(self) -> int:
        saved = [int(folder.name.removeprefix("step-")) for folder in list_checkpoints(self.path)]
        return max([self.finished_steps(), *saved])

    def is_unfinished(self) -> bool:
        return self._state.exists() and not self._finished.exists()

    def begin(self, config: Config, data: str, done: int) -> None:
        if self._took_a_step():
            new = _as_saved(config)
            for key, old in self._saved_settings().items():
                if new.get(key) != old:
                    log.info("%s changes from %s to %s", key, old, new.get(key))
        else:
            state = RunState(id=uuid.uuid4().hex, data=data)
            write_atomically(self._state, state.model_dump_json(), durable=True)
        self._finished.unlink(missing_ok=True)
        write_atomically(self._settings, config.as_yaml(), durable=True)
        with self.metrics.open("a+b") as file:  # Steps past the checkpoint are about to be taken again.
            file.seek(0)
            file.truncate(sum(len(line) for line in file.readlines()[:done] if line.endswith(b"\n")))

    def append_metrics(self, metrics: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def sync_metrics(self) -> None:
        if self.metrics.exists():
            sync(self.metrics)

    def finish(self, steps: int) -> None:
        write_atomically(self._finished, f"{steps}\n", durable=True)

    def _took_a_step(self) -> bool:
        return bool(list_checkpoints(self.path) or (self.metrics.exists() and self.metrics.stat().st_size))

    def _saved_settings(self) -> dict[str, Any]:
        try:
            return flatten(yaml.safe_load(self._settings.read_bytes()))
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"cannot read the run's settings: {' '.join(str(error).split())}") from None


def _as_saved(config: Config) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json"))
