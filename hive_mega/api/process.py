"""Working in a process that belongs to the caller's program, and gets back its state afterwards."""

import gc
import logging
import os
import resource
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tqdm import TMonitor

from hive_mega.cluster.launcher import Launch, prefer_expandable_segments
from hive_mega.console import CHATTY_LOGGERS, BesideProgressBars, quiet_libraries
from hive_mega.errors import UserError

_in_use = threading.RLock()  # A callback may evaluate.


@contextmanager
def borrowed_process() -> Iterator[Launch]:
    if not _in_use.acquire(blocking=False):
        raise UserError(
            "another thread is training, preprocessing or evaluating; a process does one at a time"
        )
    with ExitStack() as undo:
        undo.callback(_in_use.release)
        undo.callback(_end_bar_monitors, threading.enumerate())
        undo.callback(gc.collect)  # The next call needs the model's memory.
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # Each process group wraps it.
        undo.enter_context(warnings.catch_warnings())
        for logger in map(logging.getLogger, CHATTY_LOGGERS):
            undo.callback(setattr, logger, "filters", [*logger.filters])
        ours, launch = logging.getLogger("hive_mega"), Launch.from_environment()
        undo.callback(ours.setLevel, ours.level)
        ours.setLevel(logging.ERROR if launch.rank else ours.level or logging.INFO)
        if not ours.hasHandlers():  # Or else the program has said where messages go.
            ours.addHandler(handler := BesideProgressBars())
            undo.callback(ours.removeHandler, handler)
        quiet_libraries()
        prefer_expandable_segments()
        yield launch


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def _end_bar_monitors(before: list[threading.Thread]) -> None:
    for thread in threading.enumerate():
        if isinstance(thread, TMonitor) and thread not in before:
            thread.exit()
