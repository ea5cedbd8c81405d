"""File operations that stay correct when a process is killed or has company."""

import os
from pathlib import Path

from filelock import FileLock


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


def locked(path: Path, *, wait: bool = True) -> FileLock:
    """Exclude other processes and threads. Only by the kernel's lock, which a dead holder gives up."""
    return FileLock(path, blocking=wait, poll_interval=0.005, fallback_to_soft=False)
