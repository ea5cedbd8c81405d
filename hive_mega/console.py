"""What reaches the terminal: our messages, and none of the libraries' chatter."""

import io
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from tqdm.auto import tqdm

CHATTY_LOGGERS = ("DeepSpeed", "megatron", "torch.utils.cpp_extension", "torch.utils._pytree")


class _BesideProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record))
        sys.stdout.flush()


class BarIfSlow(tqdm):
    """For a library's bar over work that is mostly instant, such as fetching what is already cached."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)  # The hub's client adds it.
        options.update(delay=5, leave=False, disable=None)
        super().__init__(*arguments, **options)


def print_error(line: str, details: str = "") -> None:
    """In one write, so that the ranks' reports do not interleave. A log on a full disk loses it."""
    with suppress(OSError):
        tqdm.write(f"{details}error: {line}\n", sys.stderr, end="")
        sys.stderr.flush()


@contextmanager
def reported_once(speaks: bool) -> Iterator[None]:
    """For a check that fails alike on all ranks, before they can talk to each other."""
    if speaks:
        yield
        return
    try:
        with redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            yield
    except SystemExit:
        time.sleep(5)  # At the first exit a launcher ends all ranks, the one that would speak too.
        raise


def configure_console(speaks: bool = True) -> None:
    """Call before importing DeepSpeed or Megatron. Of a job's ranks, only one speaks."""
    ours = logging.getLogger("hive_mega")
    ours.handlers, ours.propagate = [_BesideProgressBars()], False
    ours.setLevel(logging.INFO if speaks else logging.ERROR)
    for name in CHATTY_LOGGERS:  # A filter, since they reset their levels when imported.
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(megatron|deepspeed)\.")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # DeepSpeed's calls
    warnings.filterwarnings("ignore", r"`torch\.jit\.script` is deprecated")  # Transformer Engine's import
    tqdm.set_lock(threading.RLock())  # Its default is a semaphore, whose leak by a killed rank is reported.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler announces its start and its stop.
