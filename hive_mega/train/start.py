"""Runs a job in this process, as one of its ranks."""

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch

from hive_mega.checkpoint.format import Checkpoint, DamagedCheckpoint, finished_steps, list_checkpoints
from hive_mega.cluster.signals import stop_requested
from hive_mega.cluster.watchdog import Watchdog
from hive_mega.config import Config, settings_of
from hive_mega.errors import UserError
from hive_mega.job.preparation import Job
from hive_mega.parallel.topology import Topology, connect
from hive_mega.train.loop import Training

log = logging.getLogger(__name__)

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def start_job(job: Job, watchdog: Watchdog, on_step: Callable[[dict[str, Any]], None]) -> bool:
    """Returns whether any rank was asked to stop."""
    with started(job, watchdog) as topology:
        if _has_finished(job, topology):
            log.info("%s has already finished its %d steps", job.run.path, job.steps)
            changes = job.past.record.changes_to(settings_of(job.config), job.steps) if job.past else []
            if idle := [each.setting for each in changes if each.setting in job.request.given]:
                log.info("no effect, since it has finished: %s", ", ".join(idle))
        else:
            Training(job, topology).run(watchdog, on_step)
        return topology.any(stop_requested())[0]


@contextmanager
def started(job: Job, watchdog: Watchdog) -> Iterator[Topology]:
    """The ranks are connected and the run's folder is theirs. Running out of room is a user's error."""
    limit = timedelta(minutes=job.config.run.hang_minutes)
    watchdog.begin("loading", limit.total_seconds())
    launch, store = watchdog.launch, watchdog.group_store()
    # The watchdog speaks before any collective times out, since it can name the culprit.
    with ExitStack() as claim, connect(launch, job.layout, limit + timedelta(minutes=10), store) as topology:
        with topology.together():
            if topology.is_main:
                claim.enter_context(job.run.claimed())
                if job.run.record() != job.own_record:
                    raise UserError(f"another job has written to {job.run.path} meanwhile; start again")
        try:
            yield topology
        except torch.OutOfMemoryError:
            raise UserError(f"rank {launch.rank} ran out of memory; {memory_advice(job.config)}") from None
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            place = error.filename or job.run.path
            raise UserError(
                f"cannot write to {place}: {error.strerror}; earlier checkpoints are intact"
            ) from None


def _has_finished(job: Job, topology: Topology) -> bool:
    """A run whose last checkpoint has since been damaged or removed has not."""
    steps, folders = topology.collect((finished_steps(job.run.path), list_checkpoints(job.run.path)))[0]
    if steps != job.steps or not job.config.checkpoint.saves:
        return steps == job.steps
    try:
        with topology.together():
            last = Checkpoint(folders[-1]) if folders else None
            if last:
                last.verify(topology.launch.rank, topology.launch.ranks)
    except DamagedCheckpoint:
        return False
    return last is not None and last.record.step == steps


def memory_advice(config: Config) -> str:
    """The settings that would save memory, cheapest first."""
    train, options = config.train, []
    longest, tokens = config.data.max_tokens, train.micro_batch_tokens
    if tokens is None or tokens > longest:
        options.append(f"train.micro_batch_tokens={max((tokens or 0) // 2, longest)}")
    if train.recompute != "full":
        options.append(f"train.recompute={'selective' if train.recompute == 'none' else 'full'}")
    if train.trains_backbone and not train.offload:
        options.append("train.offload=true")
    return f"try {' or '.join([*options, 'more GPUs with a larger parallel.pipeline'])}"
