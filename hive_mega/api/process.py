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

_callers: list[threading.Thread] = []  # Of the calls under way.


@contextmanager
def borrowed_process() -> Iterator[Launch]:
    launch, caller = Launch.from_environment(), threading.current_thread()
    with ExitStack() as undo:
        _callers.append(caller)
        undo.callback(_callers.remove, caller)
        if _callers[0] is not caller:
            raise UserError("another thread is in a call of hive_mega, and a process makes one at a time")
        if len(_callers) > 1 and launch.ranks > 1:
            raise UserError("every rank must make this call, and on_step runs on rank 0 alone")
        undo.callback(_end_bar_monitors, threading.enumerate())
        undo.callback(gc.collect)  # The next call needs the model's memory.
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # Each process group wraps it.
        undo.enter_context(warnings.catch_warnings())
        for logger in map(logging.getLogger, CHATTY_LOGGERS):
            undo.callback(setattr, logger, "filters", [*logger.filters])
        ours = logging.getLogger("hive_mega")
        undo.callback(ours.setLevel, ours.level)
        ours.setLevel(logging.ERROR if launch.rank else ours.level or logging.INFO)
        if not ours.hasHandlers():  # Or else the program has said where messages go.
            ours.addHandler(handler := BesideProgressBars())
            undo.callback(ours.removeHandler, handler)
        if torch := sys.modules.get("torch"):  # Or else the program has set nothing in it.
            undo.enter_context(torch.random.fork_rng([]))
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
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
