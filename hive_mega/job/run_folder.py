"""A run's folder: its record, its metrics, and who may write to it."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from hive_mega.checkpoint.best import BEST
from hive_mega.checkpoint.format import finished_steps, list_checkpoints, step_of
from hive_mega.config import Config, checked_settings, config_from, read_settings_file, settings_of
from hive_mega.errors import UserError
from hive_mega.files import locked, write_atomically
from hive_mega.job.run_record import RunRecord
from hive_mega.job.status import Outlook
from hive_mega.paths import DIVERGED, FINISHED, METRICS, PROGRESS

# The last marks a checkpoint.
OWN_NAMES = (METRICS, "config.yaml", FINISHED, BEST, "checkpoints", "zarr.json")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / METRICS
        self._settings = path / "config.yaml"
        self._record = path / "run.json"

    def record(self) -> RunRecord | None:
        """None until a step has been taken: a start that failed leaves nothing to hold on to."""
        if not self._record.exists():
            for name in (name for name in OWN_NAMES if (self.path / name).exists()):
                raise UserError(f"{self.path} is not a run, yet holds {name}; choose another run.dir")
            return None
        record = self._stored_record()
        has_metrics = self.metrics.exists() and self.metrics.stat().st_size
        if not (self.reached_step() or has_metrics or record.has_stepped):
            return None
        settings = record.settings or self.written_settings()
        if "run.seed" not in settings:
            raise UserError(f"{self._settings} is missing or incomplete")
        return record.model_copy(update={"settings": settings_of(config_from(settings))})

    def written_settings(self) -> dict[str, Any]:
        """config.yaml's, which its owner may have edited."""
        if not self._settings.exists():
            return {}
        settings = read_settings_file(self._settings)
        if not self._stored_record().settings:  # Before 0.3.0, these were how none was written.
            for key, value in settings.items():
                if value == "" or (key, value) == ("checkpoint.minutes", "30.0"):
                    settings[key] = None
        return checked_settings(settings | {"run.dir": str(self.path)})

    def check_writable(self) -> None:
        """Now, rather than at the first save."""
        if self.path.is_file():
            raise UserError(f"cannot use {self.path} as run.dir: it is a file")
        for folder in (self.path, self.path / "checkpoints", self.path / "tensorboard"):
            _check_access(folder, os.R_OK | os.W_OK | os.X_OK)
        for checkpoint in list_checkpoints(self.path):
            _check_access(checkpoint, os.R_OK | os.X_OK)
        _check_access(self.metrics, os.R_OK | os.W_OK)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """The system releases the claim however the process ends."""
        with ExitStack() as claim:
            try:
                claim.enter_context(locked(self.path / "lock", wait=False))
            except filelock.Timeout:
                raise UserError(f"another job is writing to {self.path}") from None
            except OSError as error:
                raise UserError(f"cannot use {self.path} as run.dir: {error.strerror}") from None
            yield

    def reached_step(self) -> int:
        return max([finished_steps(self.path), *map(step_of, list_checkpoints(self.path))])

    def begin(self, record: RunRecord, config: Config, lines: list[str]) -> None:
        """`lines` are the metrics to keep. A kill between the writes leaves a folder that resumes."""
        if not self._record.exists():
            self._write_record(record)
        for verdict in (FINISHED, DIVERGED):
            (self.path / verdict).unlink(missing_ok=True)
        write_atomically(self._settings, config.as_yaml(), durable=True)
        self._write_record(record)
        with self.metrics.open("a+b") as file:  # In place where it can be, for those who follow the file.
            kept = "".join(lines).encode()
            file.seek(0)
            if file.read(len(kept)) == kept:
                file.truncate(len(kept))
            else:
                write_atomically(self.metrics, kept.decode(), durable=True)

    def metrics_up_to(self, step: int) -> list[str]:
        """Whole lines. Those of later steps are about to be written again."""
        if not self.metrics.exists():
            return []
        lines = []
        for line in self.metrics.read_text(encoding="utf-8-sig", errors="replace").splitlines():
            with suppress(ValueError, KeyError, TypeError):  # A kill may have cut the last one.
                lines += [f"{line}\n"] if json.loads(line)["step"] <= step else []
        return lines

    def append_metrics(self, metrics: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def note_outlook(self, outlook: Outlook) -> None:
        with suppress(OSError):  # Only `status` reads it, and a save names a full disk.
            write_atomically(self.path / PROGRESS, json.dumps(outlook._asdict()) + "\n")

    def first_loss(self) -> float:
        """0 if no step has had a finite one."""
        with self.metrics.open("rb") as file:
            return next(filter(None, (json.loads(line)["loss"] for line in file)), 0.0)

    def finish(self, steps: int) -> None:
        write_atomically(self.path / FINISHED, f"{steps}\n", durable=True)

    def mark_diverged(self, reason: str) -> None:
        write_atomically(self.path / DIVERGED, f"{reason}\n", durable=True)

    def _stored_record(self) -> RunRecord:
        try:
            return RunRecord.model_validate_json(self._record.read_bytes())
        except ValueError:
            raise UserError(f"{self._record} is damaged") from None

    def _write_record(self, record: RunRecord) -> None:
        write_atomically(self._record, record.model_dump_json(indent=1) + "\n", durable=True)


def _check_access(path: Path, need: int) -> None:
    if path.exists() and not os.access(path, need):
        verb = "write to" if os.access(path, need & ~os.W_OK) else "read"
        raise UserError(f"cannot {verb} {path}; change its permissions, or choose another run.dir")
