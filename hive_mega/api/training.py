"""Training one stage in this process, as one of its ranks."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hive_mega.api.process import borrowed_process
from hive_mega.cluster.launcher import Launch
from hive_mega.cluster.signals import Stopped, request_stop, stopping_gently
from hive_mega.config import Config, Request
from hive_mega.errors import UserError, file_errors_explained

if TYPE_CHECKING:
    from hive_mega.job.preparation import Job

OnStep = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class TrainingResult:
    run_dir: Path
    config: Config = field(repr=False)
    metrics: list[dict[str, Any]] = field(repr=False)  # Of each step, those of earlier jobs too.


def run_training(
    recipe: str | Path,
    stage: int,
    settings: Mapping[str, Any] | None = None,
    *,
    config: str | Path | Sequence[str | Path] = (),
    on_step: OnStep | None = None,
    dry_run: bool = False,
) -> TrainingResult:
    """Train one stage or resume it, as `hive-mega train` does. Under a launcher every rank calls this.

    Rank 0 calls `on_step` with each step's metrics. If that raises, or a signal asks to stop, the step is
    saved, and all ranks raise that exception or a KeyboardInterrupt.
    """
    if on_step is not None and not callable(on_step):
        raise UserError(f"on_step={on_step!r} is not a function")
    with borrowed_process():
        job = train(partial(Request.parse, recipe, stage, config, settings=settings), dry_run, on_step)
    metrics = [json.loads(line) for line in job.run.metrics_up_to(job.steps)]
    return TrainingResult(job.run.path.absolute(), job.config, metrics)


def train(
    read_request: Callable[[], Request], dry_run: bool, on_step: OnStep | None = None, may_exit: bool = False
) -> "Job":
    """If it `may_exit`, a hang, a fault among several ranks or a second Ctrl-C ends the process at once."""
    launch, failures = Launch.from_environment(), []

    def report(metrics: dict[str, Any]) -> None:
        try:
            if on_step:
                on_step(json.loads(json.dumps(metrics)))  # Its own copy, keyed as in metrics.jsonl.
        except BaseException as error:
            failures.append(error)
            request_stop()

    with stopping_gently(launch.rank == 0, may_exit):
        # A typo is refused before the libraries load; but several ranks first meet, to refuse it once.
        request = read_request() if launch.ranks == 1 else None
        from hive_mega.cluster.raising_watchdog import RaisingWatchdog
        from hive_mega.cluster.watchdog import Watchdog

        with (Watchdog if may_exit else RaisingWatchdog)(launch) as watchdog:
            with file_errors_explained():
                from hive_mega.job.preparation import prepare_job

                job, is_stopped = prepare_job(request or read_request(), launch.ranks), False
                if not dry_run:
                    from hive_mega.train.start import start_job

                    is_stopped = start_job(job, watchdog, report)
                elif launch.rank == 0:
                    notes = (f"# {note}" for note in job.notes(job.run.reached_step()))
                    print(*notes, job.config.as_yaml(), sep="\n", end="")
            if failures:
                watchdog.begin("on_step")
                raise failures.pop()
    if is_stopped:
        raise Stopped(f"a signal stopped {job.run.path}; the same call continues it")
    return job
