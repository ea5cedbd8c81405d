"""Where a step's numbers are plotted: TensorBoard, and Weights & Biases for those who ask."""

import logging
import os
import time
from collections.abc import Mapping

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from hive_mega.config import Config
from hive_mega.errors import UserError, first_line
from hive_mega.job.run_folder import RunFolder

log = logging.getLogger(__name__)


class TensorBoard:
    """Writes at once. SummaryWriter's thread would lose steps to a kill, and die noisily on a full disk."""

    def __init__(self, run: RunFolder, done: int) -> None:
        folder = run.path / "tensorboard"
        folder.mkdir(exist_ok=True)
        self._records = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self._write(Event(file_version="brain.Event:2"))
        # Makes TensorBoard forget the steps that are about to be taken again.
        self._write(Event(step=done + 1, session_log=SessionLog(status=SessionLog.START)))

    def plot(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(Event(step=step, summary=Summary(value=values)))

    def write(self, step: int, tag: str, texts: Mapping[str, str]) -> None:
        """The page is Markdown, so the texts go into code blocks."""
        lines = (
            f"{title}\n\n" + "".join(f"    {line}\n" for line in text.splitlines())
            for title, text in texts.items()
        )
        self._write(Event(step=step, summary=text_pb(tag, "\n".join(lines))))

    def close(self) -> None:
        self._records.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._records.write(event.SerializeToString())
        self._records.flush()


class WeightsAndBiases:
    """One W&B run for all of a run's jobs. It gets the settings and the metrics, and nothing else."""

    def __init__(self, run: RunFolder, run_id: str, config: Config) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        settings = wandb.Settings(
            silent=True,
            console="off",
            disable_code=True,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        try:
            self._run = wandb.init(
                project=config.run.wandb,
                id=run_id,
                name=run.path.resolve().name,
                dir=run.path,
                resume="allow",
                config=config.model_dump(mode="json"),
                settings=settings,
            )
        except wandb.Error as error:
            raise UserError(f"run.wandb: {first_line(error)} (WANDB_MODE=offline needs no network)") from None
        # W&B drops a step of its own that it has seen, and a resumed run repeats some.
        self._run.define_metric("*", step_metric="step")
        self._is_broken = False

    def plot(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._is_broken:
            return
        try:
            self._run.log({"step": step, **scalars})
        except Exception as error:  # SIGTERM ends its helper process too, just before the save that matters.
            self._is_broken = True
            log.warning("no longer logging to Weights & Biases: %s", error)

    def close(self) -> None:
        if not self._is_broken:
            self._run.finish()
