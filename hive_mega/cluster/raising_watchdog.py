"""The watchdog in a program that goes on afterwards: the first fault is raised on every rank.

Several ranks still end their processes if one of them has died, or does not return in time.
"""

import json
import logging
import math
import pickle
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from types import TracebackType
from typing import Self

import torch
import torch.distributed as dist

from hive_mega.cluster.watchdog import Verdict, Watchdog, wait_until
from hive_mega.console import print_error
from hive_mega.errors import UserError

log = logging.getLogger(__name__)

RETURN_SECONDS = 120
UNUSED_TAG = 2**31 - 1


class RaisingWatchdog(Watchdog):
    """It also ends the process groups that are made inside it."""

    _verdict: Verdict | None = None

    def __enter__(self) -> Self:
        self._owns_groups, self._caller = not dist.is_initialized(), threading.current_thread()
        self._is_inside, self._is_first, self._undo = True, False, ExitStack()
        reminder = threading.Timer(30, log.error, ["waiting for the other ranks; each must make this call"])
        reminder.start()
        try:
            super().__enter__()
            self._wait_for_all("entered")
        except SystemExit:
            raise UserError("the ranks cannot meet, since another job has their port") from None
        except BaseException:
            self._closed.set()
            raise
        finally:
            reminder.cancel()
        if self._caller is threading.main_thread():  # A signal wakes it from what no exception would.
            previous = signal.signal(signal.SIGRTMIN, lambda *_: self._raise_if_failed())
            self._undo.callback(signal.signal, signal.SIGRTMIN, previous)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: TracebackType | None) -> None:
        self._is_inside, self._idle_seconds = False, -math.inf
        with self._undo:
            if error and self.launch.ranks > 1:
                self._end_job(lambda: self._explain_error(error), error)
            self.store.add("returned", 1)
            wait_until(lambda: self._all_have("returned"), math.inf)
            first = pickle.loads(self.store.get("error")) if self.store.add("faults", 0) else None
            super().__exit__(None, None, None)
            if self._owns_groups and dist.is_initialized():
                dist.destroy_process_group()
        if first and not (error and self._is_first):  # Its own error, if any, only followed from that one.
            raise first from None

    def begin(self, activity: str, limit_seconds: float | None = None) -> None:
        self._raise_if_failed()
        super().begin(activity, limit_seconds)

    def group_store(self) -> dist.Store:
        self._wait_for_all("ready")  # Nothing could wake a rank from making a group.
        self._raise_if_failed()
        return super().group_store()

    def _all_have(self, done: str) -> bool:
        return self.store.add(done, 0) == self.launch.ranks

    def _wait_for_all(self, done: str) -> None:
        self.store.add(done, 1)
        wait_until(lambda: self._all_have(done) or self._verdict is not None, math.inf)

    def _raise_if_failed(self) -> None:
        if self._verdict and self._is_inside:
            raise RuntimeError(self._verdict.line)

    def _end_job(self, explain: Callable[[], Verdict], error: BaseException | None = None) -> None:
        self._idle_seconds = -math.inf
        if self.store.add("faults", 1) == 1:
            verdict, self._is_first = explain(), error is not None
            if verdict.lost_ranks:
                super()._leave(verdict, announce=True)
            if not error:  # The hung thread may never get to raise.
                print_error(verdict.line, verdict.details)
            self.store.set("error", _portable(error, verdict))  # type: ignore[arg-type]
            self.store.set("verdict", json.dumps(verdict._replace(is_hang=not error)))

    def _leave(self, verdict: Verdict, announce: bool = False) -> None:
        if self._verdict:
            return
        self._verdict = verdict
        if verdict.is_hang and self._caller is threading.main_thread():
            signal.pthread_kill(self._caller.ident or 0, signal.SIGRTMIN)
        if self.launch.ranks > 1:
            if self._owns_groups and not self._all_have("returned"):
                self._threads.append(breaker := threading.Thread(target=_break_collectives, daemon=True))
                breaker.start()
            if verdict.lost_ranks or not wait_until(lambda: self._all_have("returned"), RETURN_SECONDS):
                super()._leave(verdict, self._is_first)


def _portable(error: BaseException | None, verdict: Verdict) -> bytes:
    """The same exception for the other ranks, if it survives pickling."""
    with suppress(Exception):
        copy = pickle.loads(pickle.dumps(error))
        if verdict.details:
            copy.add_note(verdict.line)
        return pickle.dumps(copy)
    return pickle.dumps(RuntimeError(verdict.line))


def _break_collectives() -> None:
    """Makes this rank's collectives fail. gloo has no abort, but closes a group in which a wait times out."""
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(RuntimeError, ValueError):
            if "gloo" in dist.get_backend(group) and group.size() > 1:
                group.recv_anysource([torch.zeros(1)], UNUSED_TAG).wait(timedelta(milliseconds=1))
    if dist.is_initialized() and "nccl" in dist.get_backend():
        dist.distributed_c10d._abort_process_group()
