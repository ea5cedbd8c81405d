"""The training loop."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from hive_mega.checkpoint.best import Score
from hive_mega.checkpoint.saver import Checkpointer
from hive_mega.cluster.signals import children_shielded, stop_requested
from hive_mega.cluster.watchdog import Watchdog
from hive_mega.errors import UserError
from hive_mega.job.planner import planner_for
from hive_mega.job.preparation import Job
from hive_mega.model.lora import fresh_factors
from hive_mega.parallel.topology import Topology
from hive_mega.planning.hardware import Hardware, typical_hardware
from hive_mega.train.divergence import find_divergence
from hive_mega.train.feed import Feed, Prefetcher, Work
from hive_mega.train.logging.metrics import plan_metrics, speed_metrics
from hive_mega.train.logging.monitor import Monitor
from hive_mega.train.progress import Progress
from hive_mega.train.rehearsal import varied_work
from hive_mega.train.schedule import learning_rate
from hive_mega.train.step import Trainer
from hive_mega.train.validation import Validation

log = logging.getLogger(__name__)


class Training:
    """A job on its ranks."""

    def __init__(self, job: Job, topology: Topology) -> None:
        self.job, self.config, self.topology, self.steps = job, job.config, topology, job.steps
        self.planner = planner_for(job.config, job.layout, _hardware(job, topology))
        self.feed = Feed(job.corpus, self.planner, topology.place.replica, job.config)
        self.prefetcher = Prefetcher(self.feed, topology.device)
        topology.at_end.callback(self.prefetcher.close)
        with children_shielded():
            self.trainer = Trainer(job.config, job.model, self.planner.placement, topology)
        self.checkpointer = Checkpointer(job.run.path, self.trainer.sharded, job.corpus, job.config)
        self.done = self.checkpointer.resume(job.checkpoints())
        if not self.done:
            factors = fresh_factors(self.trainer.sharded.shapes, job.config.run.seed)
            self.trainer.sharded.load({"weights": {**job.initial_weights(topology.device), **factors}})
        if job.config.compile:  # On all ranks at once, rather than on each when its samples first ask for it.
            with children_shielded():
                self.trainer.rehearse(varied_work(self.feed))

    def run(self, watchdog: Watchdog, on_step: Callable[[dict[str, Any]], None] | None = None) -> None:
        progress = Progress(self.done, self.steps, self.config.train.max_skips)
        [progress.asked_to_stop] = self.topology.any(stop_requested())
        if self.topology.is_main:
            self._introduce()
        works = self.prefetcher.stream(range(self.done + 1, self.steps + 1))
        with self._monitored() as record, closing(self.checkpointer):
            while not progress.is_over:
                step = progress.step + 1
                watchdog.begin(f"step {step}")
                with self._profiled(step):
                    metrics = self.step(works)
                if step % self.config.valid.every == 0 or step == self.steps:
                    metrics |= self.validate(watchdog)
                record(metrics)
                if on_step and self.topology.is_main:
                    on_step(metrics)
                progress.advance(skipped="skipped_samples" in metrics)
                self._offer_as_best(progress, metrics.get("valid_loss"))

                watchdog.begin(f"the end of step {step}")
                overdue, progress.asked_to_stop = self.topology.any(
                    self.checkpointer.is_overdue(), stop_requested()
                )
                self._save_if_due(progress, overdue)
            watchdog.begin("the last save")
            self._save_last(progress)
        self._conclude(progress)

    def step(self, works: Iterator[Work]) -> dict[str, Any]:
        start, stopwatch = time.perf_counter(), self.trainer.stopwatch
        with stopwatch.phase("data"):
            work = next(works)
        lr = learning_rate(self.config.train, work.step, self.steps)
        loss, gradient_norm = self.trainer.step(work, lr)
        metrics: dict[str, Any] = {"step": work.step, "loss": loss, "grad_norm": gradient_norm, "lr": lr}
        metrics |= speed_metrics(work.plan, start, stopwatch)
        metrics |= plan_metrics(work.plan, self.planner)
        if not math.isfinite(gradient_norm):
            log.warning("step %d was skipped: its loss or gradient is not finite", work.step)
            metrics["skipped_samples"] = [member.sample_id for member in work.plan.members]
        return metrics

    def validate(self, watchdog: Watchdog) -> dict[str, Any]:
        if not self.job.valid:
            return {}
        feed = Feed(self.job.valid, self.planner, self.topology.place.replica, self.config)
        return Validation(self.trainer, feed, watchdog.begin).metrics()

    def _offer_as_best(self, progress: Progress, losses: dict[int, float] | None) -> None:
        """By the validated depth that is nearest to the one that inference will take."""
        config, valid = self.config, self.job.valid
        if config.checkpoint.keep_best and losses and valid and not progress.skips:
            depth = min(losses, key=lambda each: (abs(each - config.usual_depth), -each))
            measure = f"depth {depth}, {config.valid.samples} samples of {valid.fingerprint}"
            self.checkpointer.offer(Score(step=progress.step, loss=losses[depth], measure=measure))

    def _save_if_due(self, progress: Progress, overdue: bool) -> None:
        self.checkpointer.raise_if_failed()
        every = self.config.checkpoint.every
        is_due = overdue or (every and progress.step % every == 0) or self.checkpointer.is_best(progress.step)
        if is_due and not progress.is_over and not progress.skips:  # Or the weights may be to blame.
            self._save(progress)

    def _save_last(self, progress: Progress) -> None:
        """Weights that have diverged are not saved, so that they push no sound checkpoint out."""
        if progress.finished or progress.gave_up:
            run, last = self.job.run, progress.last_finite
            if not self.trainer.sharded.zero.updates:
                raise UserError(
                    f"no step was finite, so nothing was learned; {run.metrics} lists their samples"
                )
            first_loss = self.topology.collect(run.first_loss() if self.topology.is_main else None)[0]
            if divergence := find_divergence(self.trainer, self.feed, last, first_loss):
                if self.topology.is_main:
                    run.mark_diverged(divergence)
                self.topology.any(True)  # No rank may end the job before that is written.
                raise UserError(
                    f"{run.path} has diverged: {divergence}. Try a lower train.lr, in another run.dir; "
                    "run.branch_from=CHECKPOINT keeps the steps up to a sound checkpoint"
                )
        self._save(progress)

    def _save(self, progress: Progress) -> None:
        if self.config.checkpoint.saves and progress.step_to_save > self.checkpointer.saved_step:
            self.checkpointer.save(progress.step_to_save, progress.finished, background=not progress.is_over)

    def _conclude(self, progress: Progress) -> None:
        run, step, saved = self.job.run, progress.step, self.checkpointer.saved_step
        if progress.finished:
            if self.topology.is_main:
                run.finish(step)
            skipped = step - self.trainer.sharded.zero.updates
            log.info("finished: %s%s", run.path, f", with {skipped} of its steps skipped" if skipped else "")
        elif progress.gave_up:
            raise UserError(
                f"steps {progress.last_finite + 1} to {step} were not finite, and changed no weight; "
                f"{run.metrics} lists their samples"
            )
        else:
            log.info("stopped after step %d; the same command continues from step %d", step, saved + 1)

    @contextmanager
    def _monitored(self) -> Iterator[Callable[[dict[str, Any]], None]]:
        if not self.topology.is_main:
            yield lambda metrics: None
            return
        job, record = self.job, self.job.record(self.done)
        for change in job.past.record.changes_to(record.settings, self.done + 1) if job.past else ():
            log.info("%s changes from %s to %s", change.setting, change.old, change.new)
        job.run.begin(record, self.config, job.past.run.metrics_up_to(self.done) if job.past else [])
        with closing(
            Monitor(job.run, record.id, self.config, self.done, self.feed.step_efforts())
        ) as monitor:
            yield monitor.record

    @contextmanager
    def _profiled(self, step: int) -> Iterator[None]:
        if step != self.config.train.profile:
            yield
            return
        with torch.profiler.profile() as profiler:
            yield
        trace = self.job.run.path / f"trace-step{step}-rank{self.topology.launch.rank}.json.gz"
        profiler.export_chrome_trace(str(trace))
        log.info("wrote %s", trace)

    def _introduce(self) -> None:
        sharded = self.trainer.sharded
        sizes = {name: math.prod(shape) for name, shape in sharded.shapes.items()}
        log.info(
            "%s of %s parameters train on %s samples | %s on %s | %s | %s",
            f"{sum(sizes[name] for name in sharded.trained):,}",
            f"{sum(sizes.values()):,}",
            f"{len(self.job.corpus):,}",
            self.job.layout,
            self.topology.device.type,
            self.config.precision,
            f"resuming after step {self.done}" if self.done else f"{self.steps} steps",
        )
        for note in self.job.notes(self.done):
            log.info("%s", note)


def _hardware(job: Job, topology: Topology) -> Hardware:
    """All ranks plan for the smallest GPU, since their plans must agree."""
    hardware = typical_hardware(topology.device.type, job.config)
    if topology.device.type == "cpu":
        return hardware
    own = torch.cuda.get_device_properties(topology.device).total_memory
    return replace(hardware, memory_bytes=min(topology.collect(own)))
