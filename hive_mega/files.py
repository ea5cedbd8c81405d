"""File operations that stay correct when a process is killed or has company."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: str, *, durable: bool = False) -> None:
    """All of the new text or all of the old, whenever the process dies; if `durable`, the machine too."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
    draft.write_text(content, encoding="utf-8")
    if durable:
        sync(draft)
    draft.replace(path)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Exclude other processes and threads. The kernel frees the lock if its holder dies."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield
        finally:
            # Closing is not enough while a forked child has the file open too.
            fcntl.flock(file, fcntl.LOCK_UN)
