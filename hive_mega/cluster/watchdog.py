"""Ends all ranks when one fails, dies or hangs, and says once which it was.

The ranks talk through torch's key-value store, from threads of their own, so it works while the main
threads are stuck in a collective. The first rank to notice a fault investigates and posts a verdict.
"""

import json
import math
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import count
from types import TracebackType
from typing import NamedTuple, NoReturn, Self

import torch.distributed as dist

from hive_mega.cluster.diagnosis import Status, dump_stacks, laggards, name_ranks
from hive_mega.cluster.launcher import Launch
from hive_mega.console import print_error
from hive_mega.errors import UserError, first_line

BEAT_SECONDS = 0.5
ROLL_CALL_SECONDS = 5
FAREWELL_SECONDS = 25  # Launchers give ranks 30 s once the first has exited.

_jobs = count()  # Of this process. Each has keys of its own in the store.


class Verdict(NamedTuple):
    line: str
    details: str = ""  # A user's error has none, and the other ranks do not repeat it.
    lost_ranks: int = 0
    is_hang: bool = False


class Watchdog:
    """Does nothing until it is entered. With several ranks, a fault then ends the process from within."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._limit_seconds = math.inf
        self._activity, self._progress, self._beats = "start-up", 0, 0
        self._idle_seconds, self._store_heard_at = 0.0, 0.0
        self._closed, self._leaving = threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=task, daemon=True) for task in (self._beat, self._guard)]

    def begin(self, activity: str, limit_seconds: float | None = None) -> None:
        """The next activity must begin within the limit, which holds until another is given."""
        self._activity, self._progress, self._idle_seconds = activity, self._progress + 1, 0.0
        self._limit_seconds = limit_seconds or self._limit_seconds

    def group_store(self) -> dist.Store:
        """For this job's process groups. It has its own connection, since they block it while they wait."""
        return dist.PrefixStore("groups", self.store.clone())

    def __enter__(self) -> Self:
        self.store = _join(self.launch)
        self._post_status()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: TracebackType | None) -> None:
        if error and self.launch.ranks > 1:
            self._end_job(lambda: self._explain_error(error))
        if self.launch.rank == 0:  # It hosts the store, so it leaves last.
            wait_until(lambda: self.store.add("left", 0) == self.launch.ranks - 1, math.inf)
        self._closed.set()
        for thread in self._threads:
            thread.join()
        self.store.add("left", 1)

    def _beat(self) -> None:
        try:
            while not self._closed.wait(BEAT_SECONDS):
                self._post_status()
                if self.store.check(["verdict"]):
                    self._leave(Verdict(*json.loads(self.store.get("verdict"))))
                self._store_heard_at = time.monotonic()
        except dist.DistError:
            self._leave_without_store()

    def _guard(self) -> None:
        """Counts ticks, not the clock, so that a job which was suspended as a whole carries on."""
        while not self._closed.wait(BEAT_SECONDS):
            self._idle_seconds += BEAT_SECONDS
            if self._idle_seconds > self._limit_seconds:
                if not wait_until(self._store_answers, ROLL_CALL_SECONDS):
                    self._leave_without_store()
                self._end_job(self._explain_stall)

    def _store_answers(self) -> bool:
        return time.monotonic() - self._store_heard_at < 2 * BEAT_SECONDS

    def _status(self) -> Status:
        return Status.of_this_rank(self._beats, self._progress, self._activity)

    def _post_status(self) -> None:
        self._beats += 1
        self.store.set(f"status/{self.launch.rank}", json.dumps(self._status()))

    def _roll_call(self) -> tuple[dict[int, Status], list[int]]:
        """Every rank's last status, and the ranks that no longer post one."""

        def read() -> dict[int, Status]:
            keys = {rank: f"status/{rank}" for rank in range(self.launch.ranks)}
            return {
                rank: Status(*json.loads(self.store.get(key)))
                for rank, key in keys.items()
                if self.store.check([key])
            }

        def silent() -> list[int]:
            return [rank for rank, status in read().items() if status == before.get(rank)]

        before = read()
        wait_until(lambda: not silent(), ROLL_CALL_SECONDS, pause=BEAT_SECONDS)
        return read(), silent()

    def _explain_error(self, error: BaseException) -> Verdict:
        if isinstance(error, UserError):
            on_first_node = self.launch.rank == self.launch.local_rank
            return Verdict(str(error) if on_first_node else f"{error} (on {socket.gethostname()})")
        statuses, silent = self._roll_call()
        name, trace = name_ranks([self.launch.rank], statuses), "".join(traceback.format_exception(error))
        if silent:  # Then this error is most likely a broken connection.
            verdict = _blame_silence(silent, statuses)
            return verdict._replace(details=f"error of {name}:\n{trace}{verdict.details}")
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        return Verdict(f"{name} failed in {self._activity}: {summary}", trace)

    def _explain_stall(self) -> Verdict:
        statuses, silent = self._roll_call()
        if silent:
            return _blame_silence(silent, statuses)
        late = laggards(statuses)
        return Verdict(
            f"{name_ranks(late, statuses)} hung in {statuses[late[0]].activity}: no progress within "
            f"run.hang_minutes={self._limit_seconds / 60:g}",
            dump_stacks(statuses),
        )

    def _end_job(self, explain: Callable[[], Verdict]) -> None:
        try:
            if self.store.add("faults", 1) > 1:
                time.sleep(FAREWELL_SECONDS)  # The first one's verdict ends this wait, unless it died too.
            self._leave(explain(), announce=True)
        except dist.DistError:
            self._leave_without_store()

    def _leave(self, verdict: Verdict, announce: bool = False) -> None:
        self._leaving.acquire()  # For good: a second thread that gets here has nothing to add.
        with suppress(dist.DistError):
            if announce:
                print_error(verdict.line, verdict.details)
                self.store.set("verdict", json.dumps(verdict))
            elif verdict.details:
                print_error(f"rank {self.launch.rank} stops because {verdict.line}")
            living = self.launch.ranks - verdict.lost_ranks
            self.store.add("left", 1)
            if self.launch.rank == 0:
                wait_until(lambda: self.store.add("left", 0) >= living, FAREWELL_SECONDS)
        os._exit(1)  # With no clean-up, which would wait for collectives that never complete.

    def _leave_without_store(self) -> NoReturn:
        rank = self.launch.rank
        # A thread that holds the lock has spoken already, but may be stuck in the store.
        if self._leaving.acquire(timeout=FAREWELL_SECONDS):
            stack = dump_stacks({rank: self._status()}) if rank == 1 else ""
            print_error(f"rank {rank} stops because rank 0 died or froze in {self._activity}", stack)
        os._exit(1)


def _join(launch: Launch) -> dist.Store:
    if launch.ranks == 1:
        return dist.HashStore()
    launch.export()
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"watchdog/{attempt}/{next(_jobs)}", _lasting_store(launch))
    size = str(launch.ranks)
    if store.compare_set("ranks", "", size) != size.encode() or store.add(f"joined/{launch.rank}", 1) > 1:
        sys.exit(1)  # This is another job's store. Our rank 0 finds its port taken, and says so.
    return store


@cache
def _lasting_store(launch: Launch) -> dist.Store:
    """If rank 0 closed it between two jobs, a quicker rank might have joined it again by then."""
    try:
        return next(dist.rendezvous("env://", launch.rank, launch.ranks))[0]
    except (ValueError, dist.DistError) as error:
        raise UserError(
            f"the ranks cannot meet; is their address right and its port free? {first_line(error)}"
        ) from None


def _blame_silence(silent: list[int], statuses: dict[int, Status]) -> Verdict:
    line = f"{name_ranks(silent, statuses)} died or froze in {statuses[silent[0]].activity}"
    return Verdict(line, dump_stacks({rank: statuses[rank] for rank in silent}), len(silent))


def wait_until(condition: Callable[[], bool], seconds: float, pause: float = 0.02) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True
