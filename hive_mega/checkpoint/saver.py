"""Saving and resuming, on all ranks at once.

Each array has one writer, which collects its pieces from the ranks that hold them. So no file has two
writers, and no rank holds more than a few whole arrays. It runs in the background, on a snapshot.
A run writes its frozen weights once, and its later checkpoints link to those files.
"""

import logging
import math
import shutil
import time
from collections import ChainMap, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle, product, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hive_mega.checkpoint.best import SCORE, Score, best_checkpoint, link_best, stored_score
from hive_mega.checkpoint.format import (
    Checkpoint,
    CheckpointRecord,
    DamagedCheckpoint,
    checkpoint_folder,
    link_array,
    list_checkpoints,
    write_array,
    write_index,
)
from hive_mega.cluster.host_memory import available_memory
from hive_mega.config import Config
from hive_mega.data.corpus import Corpus
from hive_mega.errors import UserError
from hive_mega.files import sync
from hive_mega.model.weights import KINDS
from hive_mega.parallel.sharded_model import ShardedModel
from hive_mega.parallel.topology import new_host_group
from hive_mega.paths import METRICS
from hive_mega.planning.balance import balance
from hive_mega.planning.layout import Place

log = logging.getLogger(__name__)

ARRAYS_IN_FLIGHT = 4  # Per rank, so that the disk is busy while the next array is collected.
FINAL = "final"  # Marks the checkpoint of a run's last step, which is never removed.


class ArrayJob(NamedTuple):
    kind: str
    name: str
    stage: int
    tensor_ranks: int  # How many hold different shards.
    writer: int

    @property
    def path(self) -> str:
        return f"{self.kind}/{self.name}"


class Checkpointer:
    def __init__(self, run: Path, sharded: ShardedModel, corpus: Corpus, config: Config) -> None:
        self.run, self.sharded, self.corpus, self.config = run, sharded, corpus, config
        self.topology = sharded.topology
        self.saved_step, self.saved_at = 0, time.monotonic()
        self._snapshot: dict[ArrayJob, Tensor] = {}
        self._earlier: Path | None = None  # This run's checkpoint that was last loaded or written.
        self._best: Score | None = None
        self._jobs = self._assign_writers()
        self._group = new_host_group(self.topology.timeout)  # The background thread's own.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._saving: Future[None] | None = None

    def resume(self, folders: list[Path]) -> int:
        """Load the last sound one of the main rank's `folders`. Returns its step, or 0 if there is none."""
        folders = self.topology.collect(folders)[0]
        for position, folder in reversed(list(enumerate(folders))):
            try:
                with self.topology.together():
                    checkpoint = Checkpoint(folder)
                self.sharded.load(
                    {kind: checkpoint.arrays(kind) for kind in KINDS}, checkpoint.record.updates
                )
            except DamagedCheckpoint as error:
                if position == 0:
                    raise UserError(f"{error}; there is no earlier one to resume from") from None
                log.warning("%s; trying the one before", error)
                continue
            for damaged in folders[position + 1 :] if self.topology.is_main else []:
                damaged.rename(damaged.with_name(f"{damaged.name}.damaged-{time.time_ns()}"))
            self.saved_step = checkpoint.record.step
            self._best = self.topology.collect(stored_score(self.run) if self.topology.is_main else None)[0]
            # A branch shares no file with its parent.
            self._earlier = folder if folder == checkpoint_folder(self.run, self.saved_step) else None
            return self.saved_step
        return 0

    def offer(self, score: Score) -> None:
        if math.isfinite(score.loss) and score.beats(self._best):
            self._best = score

    def is_best(self, step: int) -> bool:
        return self._best is not None and self._best.step == step

    def save(self, step: int, final: bool = False, background: bool = True) -> None:
        """Returns once training may go on; `wait` returns once the checkpoint is safe on disk."""
        self.wait()
        sharded, place = self.sharded, self.topology.place
        pieces = {
            job: sharded.piece(job.name, job.kind)
            for job in self._jobs
            if job.stage == place.stage and place.tensor_rank < job.tensor_ranks
        }
        changing = {job: piece for job, piece in pieces.items() if job.name in sharded.trained}
        background = background and self._has_room_for(changing)
        if background:
            pieces |= self._take_snapshot(changing)
        encoding = self.corpus.encoding  # Preprocessing fixed the tiles, whatever this job's settings say.
        lora = self.config.train.lora
        record = CheckpointRecord(
            step=step,
            updates=sharded.zero.updates,
            model=sharded.model.config,
            max_tiles=encoding.max_tiles,
            max_tokens=encoding.max_tokens,
            lora_scale=lora.scale if lora else None,
        )
        marks = {FINAL: ""} if final else {}
        if self._best and self.is_best(step):
            marks[SCORE] = self._best.model_dump_json()
        self._saving = self._thread.submit(self._write, record, pieces, marks)
        self.saved_step, self.saved_at = step, time.monotonic()
        if not background:
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()

    def is_overdue(self) -> bool:
        return time.monotonic() - self.saved_at > self.config.checkpoint.seconds

    def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def _has_room_for(self, pieces: dict[ArrayJob, Tensor]) -> bool:
        needed = 0 if self._snapshot else 2 * sum(piece.nbytes for piece in pieces.values())
        [cramped] = self.topology.any(needed * self.topology.launch.local_ranks > available_memory())
        return not cramped

    def _take_snapshot(self, pieces: dict[ArrayJob, Tensor]) -> dict[ArrayJob, Tensor]:
        """The buffers are kept: faulting in fresh pages costs several times the copy."""
        self._snapshot = self._snapshot or {job: torch.empty(len(piece)) for job, piece in pieces.items()}
        return {job: self._snapshot[job].copy_(piece) for job, piece in pieces.items()}

    def _write(self, record: CheckpointRecord, pieces: dict[ArrayJob, Tensor], marks: dict[str, str]) -> None:
        folder = checkpoint_folder(self.run, record.step)
        partial = folder.with_name(f"{folder.name}.partial")
        if self.topology.is_main:
            self._remove_partial()
        dist.barrier(self._group)
        linked = self._link_frozen(self._earlier, partial) if self._earlier else set()
        unwritten = [job for job in self._jobs if job not in linked]
        failure = self._first_failure(self._write_arrays(partial, unwritten, pieces))
        if self.topology.is_main:
            failure = failure or _attempt(self._commit, partial, folder, record, marks)
            self._remove_partial()
        if failure := self._first_failure(failure):
            raise UserError(
                f"cannot save {folder}: {failure.strerror or failure}; earlier checkpoints are intact"
            )
        self._earlier = folder

    def _link_frozen(self, earlier: Path, folder: Path) -> set[ArrayJob]:
        """Returns the arrays that any rank has linked."""
        own = {
            job: _attempt(link_array, earlier, folder, job.path, self.sharded.shapes[job.name])
            for job in self._jobs
            if job.writer == self.topology.launch.rank and job.name not in self.sharded.trained
        }
        failures = ChainMap(*self.topology.collect(own, self._group))
        if failure := next(filter(None, failures.values()), None):
            log.warning(
                "cannot share frozen weights with %s: %s; they are written again",
                earlier,
                failure.strerror or failure,
            )
        return {job for job, failure in failures.items() if not failure}

    def _write_arrays(
        self, folder: Path, unwritten: list[ArrayJob], pieces: dict[ArrayJob, Tensor]
    ) -> OSError | None:
        """In rounds of one array per writer, which bounds the memory. A failure does not stop the rounds."""
        rank, queues = self.topology.launch.rank, defaultdict(list)
        for tag, job in enumerate(unwritten):
            queues[job.writer].append((tag, job))
        # Arrays come largest first, so the first few buffers fit all the others.
        sizes = [math.prod(self.sharded.shapes[job.name]) for _, job in queues[rank][:ARRAYS_IN_FLIGHT]]
        buffers = cycle([torch.empty(size) for size in sizes])
        writes: list[Future[OSError | None]] = []
        with ThreadPoolExecutor(ARRAYS_IN_FLIGHT, thread_name_prefix="checkpoint-file") as files:
            for turns in zip_longest(*queues.values()):
                jobs = dict(filter(None, turns))
                sends = [
                    dist.isend(pieces[job].cpu(), job.writer, self._group, tag)
                    for tag, job in jobs.items()
                    if job in pieces and job.writer != rank and len(pieces[job])
                ]
                for tag, job in jobs.items():
                    if job.writer == rank:
                        values = self._collect(job, tag, pieces.get(job), next(buffers)).numpy()
                        writes.append(files.submit(_attempt, write_array, folder, job.path, values))
                for send in filter(None, sends):
                    send.wait()
                if len(writes) >= ARRAYS_IN_FLIGHT:
                    writes[-ARRAYS_IN_FLIGHT].result()  # Its buffer is the next.
        return next(filter(None, (write.result() for write in writes)), None)

    def _first_failure(self, own: OSError | None) -> OSError | None:
        return next(filter(None, self.topology.collect(own, self._group)), None)

    def _remove_partial(self) -> None:
        for leftover in self.run.glob("checkpoints/step-*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _collect(self, job: ArrayJob, tag: int, own: Tensor | None, buffer: Tensor) -> Tensor:
        layout, shape = self.topology.layout, self.sharded.shapes[job.name]
        logical = buffer[: math.prod(shape)].view(shape)
        for tensor_rank in range(job.tensor_ranks):
            shard = self.sharded.shard(job.name, tensor_rank)
            values = logical if shard.index is None else torch.empty(shard.shape)
            for replica in range(layout.replicas):
                holder = layout.rank(Place(job.stage, replica, tensor_rank))
                piece = values.view(-1)[shard.piece(replica, layout.replicas)]
                if holder == job.writer and own is not None:
                    piece.copy_(own)
                elif len(piece):
                    dist.recv(piece, holder, self._group, tag)
            if shard.index is not None:
                logical.index_copy_(shard.dim, shard.index, values)
        return logical

    def _commit(self, partial: Path, folder: Path, record: CheckpointRecord, marks: dict[str, str]) -> None:
        self.corpus.tokenizer.save(partial)
        for name, content in marks.items():
            (partial / name).write_text(content)
        write_index(partial, record, {job.path: self.sharded.shapes[job.name] for job in self._jobs})
        if (self.run / METRICS).exists():  # A power cut must not leave a gap before the resumed step.
            sync(self.run / METRICS)
        partial.rename(folder)
        sync(folder.parent)
        link_best(self.run)
        sync(self.run)
        best = best_checkpoint(self.run)
        for old in list_checkpoints(self.run)[: -self.config.checkpoint.keep]:
            if old != best and not (old / FINAL).exists():
                # Renamed, so that a kill never leaves half a checkpoint.
                old.rename(old.with_name(f"{old.name}.partial"))

    def _assign_writers(self) -> list[ArrayJob]:
        """A stage's arrays are shared evenly among its ranks: the trained ones, and apart the frozen ones."""
        sharded, layout, jobs = self.sharded, self.topology.layout, []
        for stage, trained in product(range(layout.stages), (True, False)):
            own = (name for name in sharded.shapes if min(sharded.stages[name]) == stage)
            names = [name for name in own if (name in sharded.trained) == trained]
            arrays = [(kind, name) for name in names for kind in sharded.kinds(name)]
            sizes = np.array([math.prod(sharded.shapes[name]) for _, name in arrays], dtype=np.float64)
            first_rank = layout.rank(Place(stage, 0, 0))
            for writer, share in enumerate(balance(sizes, layout.replicas * layout.tensor), first_rank):
                for kind, name in (arrays[index] for index in share):
                    is_split = sharded.shard(name, 0).index is not None
                    jobs.append(ArrayJob(kind, name, stage, layout.tensor if is_split else 1, writer))
        return sorted(jobs, key=lambda job: -math.prod(sharded.shapes[job.name]))  # Even rounds.


def _attempt(action: Callable[..., None], *arguments: object) -> OSError | None:
    try:
        action(*arguments)
    except OSError as error:
        return error
    return None
