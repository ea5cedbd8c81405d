"""Signals that ask a run to save and stop. Their handler only takes a note, for the end of the step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_received: list[int] = []
_listening: list[object] = []  # A step's callback may make a call of its own.


class Stopped(KeyboardInterrupt):
    """A signal has stopped a run, in good order."""


def stop_requested() -> bool:
    return bool(_received)


def request_stop() -> None:
    _received.append(signal.SIGINT)


@contextmanager
def stopping_gently(speaks: bool, may_exit: bool) -> Iterator[None]:
    def note(number: int, _frame: FrameType | None) -> None:
        _received.append(number)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL if may_exit else signal.default_int_handler)
            if speaks and os.getpid() == process:  # A forked worker inherits this handler.
                with suppress(OSError):  # Not print, which the handler may have interrupted.
                    os.write(2, b"\nstopping after this step; another Ctrl-C quits without saving\n")

    # Only the main thread gets signals, and a handler that Python did not install could not be put back.
    process, is_main = os.getpid(), threading.current_thread() is threading.main_thread()
    heeded = [number for number in STOP_SIGNALS if is_main and signal.getsignal(number) is not None]
    if signal.SIGHUP in heeded and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
        heeded.remove(signal.SIGHUP)
    previous = {number: signal.signal(number, note) for number in heeded}
    _listening.append(note)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _listening.remove(note)
        if not _listening:
            _received.clear()


@contextmanager
def children_shielded() -> Iterator[None]:
    """Processes that start in here, such as the compiler's, never see the signals that Slurm sends to all.

    They inherit this thread's mask. The rank itself takes the signals on its other threads, or afterwards.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS} - {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def shield_worker(_index: int) -> None:
    """Launchers and Slurm signal a rank's data workers too, and a dead worker would fail the last step."""
    rank = os.getppid()

    def exit_with_rank() -> None:
        while os.getppid() == rank:
            if (received := signal.sigtimedwait({signal.SIGTERM}, 0.5)) and received.si_pid == rank:
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=exit_with_rank, daemon=True).start()
