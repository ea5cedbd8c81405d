"""What a person watching sees: a bar on a terminal or lines in a log, metrics.jsonl and the dashboards."""

import logging
import math
import shutil
import sys
import time
from collections import deque
from collections.abc import Mapping
from statistics import median
from typing import Any

import numpy as np
from tqdm import tqdm

from hive_mega.config import Config, flatten
from hive_mega.job.run_folder import RunFolder
from hive_mega.job.status import Outlook
from hive_mega.model.settling import idle_loop_warning
from hive_mega.train.logging.dashboards import TensorBoard, WeightsAndBiases

log = logging.getLogger(__name__)

NOTE_SECONDS = 10  # Between two notes for `hive-mega status`.


class Monitor:
    """Lives on the main rank only."""

    def __init__(self, run: RunFolder, run_id: str, config: Config, done: int, efforts: np.ndarray) -> None:
        """`efforts` has each step's time, in any unit."""
        steps, self._efforts, self._left = len(efforts), efforts, efforts.sum() - efforts.cumsum()
        self.run, self.steps, self.log_every, self.first = run, steps, config.run.log_every, done + 1
        self._board = TensorBoard(run, done)
        self._dashboards: list[TensorBoard | WeightsAndBiases] = [self._board]
        if config.run.wandb:
            self._dashboards.append(WeightsAndBiases(run, run_id, config))
        columns, rows = shutil.get_terminal_size()
        self._bar = tqdm(
            total=steps,
            initial=done,
            ncols=columns - 1,
            nrows=rows,
            bar_format="{n_fmt}/{total_fmt} {bar} {desc}",
            disable=not (sys.stdout.isatty() and sys.stderr.isatty()),
        )
        self._recent_paces: deque[float] = deque(maxlen=50)
        self._outlook, self._noted_at = (
            Outlook(steps, None, 60 * config.run.hang_minutes + NOTE_SECONDS),
            -math.inf,
        )
        run.note_outlook(self._outlook)

    def record(self, metrics: Mapping[str, Any]) -> None:
        finite = _finite(metrics)
        self.run.append_metrics(finite)
        scalars = {
            key.replace(".", "/"): value
            for key, value in flatten(finite).items()
            if key != "step" and isinstance(value, int | float)
        }
        for dashboard in self._dashboards:
            dashboard.plot(metrics["step"], scalars)
        for number, texts in enumerate(metrics.get("valid_answers", ()), 1):
            self._board.write(metrics["step"], f"valid_answers/{number}", texts)
        self._show(metrics)

    def close(self) -> None:
        self.run.note_outlook(self._outlook._replace(patience=0))
        self._bar.close()
        for dashboard in self._dashboards:
            dashboard.close()

    def _show(self, metrics: Mapping[str, Any]) -> None:
        step = metrics["step"]
        self._recent_paces.append(metrics["step_seconds"] / self._efforts[step - 1])
        left = float(median(self._recent_paces) * max(0, self._left[step - 1]))
        self._outlook = self._outlook._replace(seconds_left=left)
        if time.monotonic() > self._noted_at + NOTE_SECONDS:
            self._noted_at = time.monotonic()
            self.run.note_outlook(self._outlook)
        figures = [
            f"loss {metrics['loss']:.4f}",
            f"{metrics['tokens_per_s']:,.0f} tokens/s",
            f"{metrics['tflops_per_rank']:.4g} TFLOP/s" + (" per rank" if self._bar.disable else ""),
            f"{metrics['memory_gib']:.1f} GiB",
            f"ETA {tqdm.format_interval(left)}",
        ]
        self._bar.set_description_str(", ".join(figures), refresh=False)
        self._bar.update()
        if self._bar.disable and (step % self.log_every == 0 or step in (self.first, self.steps)):
            log.info("step %d/%d | %s", step, self.steps, " | ".join(figures))
        for depth, loss in metrics.get("valid_loss", {}).items():
            accuracy = f"{metrics['valid_accuracy'][depth]:.1%}"
            log.info(
                "step %d | validation at depth %s | loss %.4f | exact answers %s", step, depth, loss, accuracy
            )
        if loop := metrics.get("loop"):
            _show_loop(step, loop)


def _show_loop(step: int, loop: Mapping[str, Any]) -> None:
    depth, loss, without = loop["depth"], loop["loss"], loop["loss_without"]
    rises = ", ".join(f"{name.replace('_', ' ')} {each - loss:+.4f}" for name, each in without.items())
    log.info("step %d | the loss at depth %d without: %s", step, depth, rises)
    if "state" in without and (warning := idle_loop_warning(depth, loss, without["state"])):
        log.warning("step %d | %s", step, warning)


def _finite(value: Any) -> Any:
    """JSON has no NaN, so it becomes null."""
    if isinstance(value, Mapping):
        return {key: _finite(inner) for key, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
