"""What reaches the terminal: our messages, and none of the libraries' chatter."""

import errno
import io
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from tqdm.asyncio import tqdm  # As tqdm.auto, which would warn in a notebook without widgets.
from wrapt import ObjectProxy

CHATTY_LOGGERS = ("DeepSpeed", "megatron", "torch.utils.cpp_extension", "torch.utils._pytree")
READER_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)


class BesideProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        with suppress(OSError):  # A log on a full disk loses the line, and the work goes on.
            tqdm.write(self.format(record), stream)
            stream.flush()


class _OutlivingItsReader(ObjectProxy):
    """Once its pipe or its terminal is gone, this stream leads nowhere."""

    def write(self, text: str) -> int:
        with self._forgiving():
            self.__wrapped__.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self.__wrapped__.flush()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in READER_GONE:
                raise
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())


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
def outliving_readers() -> Iterator[None]:
    """Ctrl-C ends a `tee` at once, and the job that writes to it still has a step to save."""
    with ExitStack() as stack:
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            lasting = _OutlivingItsReader(stream or Path(os.devnull).open("w"))  # noqa: SIM115 (for good)
            stack.enter_context(redirect(lasting))
            stack.callback(lasting.flush)
        yield


@contextmanager
def reported_once(speaks: bool) -> Iterator[None]:
    """For a check that fails alike on all ranks, before they can talk to each other."""
    if speaks:
        yield
        return
    try:
        with redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            yield
    except SystemExit as stop:
        time.sleep(5)  # At the first exit a launcher ends all ranks, the one that would speak too.
        sys.exit(1 if isinstance(stop.code, str) else stop.code)


def configure_console(speaks: bool = True) -> None:
    """For a process that is all ours. Of a job's ranks, only one speaks."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' names reach it, whatever the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    ours = logging.getLogger("hive_mega")
    ours.handlers, ours.propagate = [BesideProgressBars()], False
    ours.setLevel(logging.INFO if speaks else logging.ERROR)
    tqdm.set_lock(threading.RLock())  # Its default is a semaphore, whose leak by a killed rank is reported.
    quiet_libraries()


def quiet_libraries() -> None:
    """Call before importing DeepSpeed or Megatron."""
    for name in CHATTY_LOGGERS:  # A filter, since they reset their levels when imported.
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(megatron|deepspeed)\.")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # DeepSpeed's calls
    warnings.filterwarnings("ignore", r"`torch\.jit\.script` is deprecated")  # Transformer Engine's import
    # Inductor reads Triton's defaults for a cache key. Its kernels and ours state their own choice.
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION is unset")
    warnings.filterwarnings("ignore", "IProgress not found")  # The hub's client, in a notebook
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler announces its start and its stop.
