"""What a person watching sees: a bar on a terminal or lines in a log, metrics.jsonl and the dashboards."""

import logging
import math
import shutil
import sys
from collections import deque
from collections.abc import Mapping
from statistics import median
from typing import Any

from tqdm import tqdm

from hive_mega.config import Config, flatten
from hive_mega.job.run_folder import RunFolder
from hive_mega.train.logging.dashboards import TensorBoard, WeightsAndBiases

log = logging.getLogger(__name__)


class Monitor:
    """Lives on the main rank only."""

    def __init__(self, run: RunFolder, run_id: str, config: Config, done: int, steps: int) -> None:
        self.run, self.steps, self.log_every, self.first = run, steps, config.run.log_every, done + 1
        self._dashboards: list[TensorBoard | WeightsAndBiases] = [TensorBoard(run, done)]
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
        self._recent_seconds: deque[float] = deque(maxlen=50)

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
        self._show(metrics)

    def close(self) -> None:
        self._bar.close()
        for dashboard in self._dashboards:
            dashboard.close()

    def _show(self, metrics: Mapping[str, Any]) -> None:
        step = metrics["step"]
        self._recent_seconds.append(metrics["step_seconds"])
        figures = [
            f"loss {metrics['loss']:.4f}",
            f"{metrics['tokens_per_s']:,.0f} tokens/s",
            f"{metrics['tflops_per_rank']:.4g} TFLOP/s" + (" per rank" if self._bar.disable else ""),
            f"{metrics['memory_gib']:.1f} GiB",
            f"ETA {tqdm.format_interval(median(self._recent_seconds) * (self.steps - step))}",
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


def _finite(value: Any) -> Any:
    """JSON has no NaN, so it becomes null."""
    if isinstance(value, Mapping):
        return {key: _finite(inner) for key, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
