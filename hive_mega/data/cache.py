"""A bounded cache of downloaded files, shared by all processes of a node.

Its state is the files, named by their content, and a bound on their size, so a kill leaves nothing stale.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hive_mega.data.format import FileEntry
from hive_mega.errors import UserError, file_errors_explained
from hive_mega.files import locked

SUFFIX = ".cached"
EVICTED_SHARE = 0.01  # Freed at once, so that not every download has to look at every file.


class NodeCache:
    def __init__(self, folder: str | None, limit: int) -> None:
        default = Path(tempfile.gettempdir(), f"hive-mega-cache-{os.getuid()}")
        self._folder = Path(folder).absolute() if folder else default
        self._limit = limit
        with file_errors_explained(f"cannot make the cache {self._folder}"):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not folder and self._folder.lstat().st_uid != os.getuid():
            raise UserError(f"{self._folder} belongs to another user; set data.cache_dir")

    def get(self, file: FileEntry, download: Callable[[Path], None]) -> Path:
        """The file's path. One process downloads it while the others that want it wait."""
        path = self._path(file)
        if not _mark_used(path):
            # 256 lanes, each with a lock and a folder, bound what a kill can leave behind.
            lane = self._folder / "hive-downloads" / file.digest[:2]
            with locked(lane.with_suffix(".lock")):
                if not _mark_used(path):
                    shutil.rmtree(lane, ignore_errors=True)
                    lane.mkdir()
                    download(lane / path.name)
                    self._admit(lane / path.name, file.size)
        return path

    def discard(self, file: FileEntry) -> None:
        self._path(file).unlink(missing_ok=True)

    def _path(self, file: FileEntry) -> Path:
        return self._folder / f"{file.digest}{SUFFIX}"

    def _admit(self, download: Path, size: int) -> None:
        tally = self._folder / "hive-downloads" / "most-bytes-kept"
        with locked(self._folder / "hive-downloads" / "admission.lock"):
            kept = int(tally.read_bytes() or self._limit) if tally.exists() else self._limit
            if kept + size > self._limit:
                kept = self._evict_down_to(self._limit * (1 - EVICTED_SHARE) - size)
            tally.write_text(str(kept + size))
            _mark_used(download)
            download.replace(self._folder / download.name)

    def _evict_down_to(self, room: float) -> int:
        """Returns the bytes that are left."""
        files, total, kept = [], 0, 0
        for path in self._folder.glob("[0-9a-f]" * 32 + SUFFIX):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(files, reverse=True):
            if (total := total + size) > room:
                path.unlink(missing_ok=True)
            else:
                kept = total
        return kept


def _mark_used(path: Path) -> bool:
    try:
        os.utime(path, ns=(time.time_ns(),) * 2)
    except FileNotFoundError:
        return False
    return True
