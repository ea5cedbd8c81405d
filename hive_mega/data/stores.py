"""Where a data set's files come from: the user's folder, only ever read, or an object store."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import tenacity

from hive_mega.config import DataConfig
from hive_mega.data.cache import NodeCache
from hive_mega.data.format import MANIFEST, UNFINISHED_SUFFIX, FileEntry, digest
from hive_mega.errors import UserError
from hive_mega.paths import expanded

DAMAGED_DOWNLOADS_TO_GIVE_UP = 3
LONGEST_PAUSE_SECONDS = 30
# At start-up, a store that does not answer is more likely a wrong address than an outage.
OPENING_RETRY_SECONDS = 20

log = logging.getLogger(__name__)


class Damaged(Exception):
    """A file does not hold what the manifest says."""


class FolderStore:
    def __init__(self, location: str) -> None:
        self._folder = Path(expanded(location)).absolute()

    def manifest(self) -> bytes:
        if (self._folder / MANIFEST).is_file():
            return (self._folder / MANIFEST).read_bytes()
        if Path(f"{self._folder}{UNFINISHED_SUFFIX}").is_dir():
            raise UserError(f"{self._folder} is not finished; run its preprocessing again to continue")
        if self._folder.exists():
            raise UserError(
                f"{self._folder} is not a preprocessed data set; make one with `hive-mega preprocess`"
            )
        raise UserError(f"the data set {self._folder} does not exist")

    def check(self, file: FileEntry) -> None:
        """As much as can be told without reading the file."""
        path = self._folder / file.name
        if not path.is_file() or path.stat().st_size != file.size:
            raise UserError(f"{path} is missing or incomplete; copy or make the data set again")

    def read[Result](self, file: FileEntry, reader: Callable[[Path], Result]) -> Result:
        path = self._folder / file.name
        try:
            return reader(path)
        except Damaged:
            raise UserError(f"{path} is corrupt (checksum mismatch); copy or make it again") from None
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None


class RemoteStore:
    def __init__(self, url: str, config: DataConfig) -> None:
        self._url = url.rstrip("/")
        self._patience = config.retry_seconds
        self._cache = NodeCache(config.cache_dir, int(config.cache_gib * 2**30))

    def manifest(self) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            self._download(MANIFEST, Path(folder, MANIFEST), min(self._patience, OPENING_RETRY_SECONDS))
            return Path(folder, MANIFEST).read_bytes()

    def read[Result](self, file: FileEntry, reader: Callable[[Path], Result]) -> Result:
        damaged = 0
        while damaged < DAMAGED_DOWNLOADS_TO_GIVE_UP:
            try:
                return reader(self._cache.get(file, lambda path: self._download_intact(file, path)))
            except Damaged:
                self._cache.discard(file)
                damaged += 1
            except FileNotFoundError:
                log.debug("%s was evicted by another process just before it was read", file.name)
        raise UserError(f"{self._url}/{file.name} is corrupt (checksum mismatch); upload it again")

    def _download_intact(self, file: FileEntry, path: Path) -> None:
        self._download(file.name, path, self._patience)
        if digest(path.read_bytes()) != file.digest:
            raise Damaged

    def _download(self, name: str, path: Path, patience: float) -> None:
        from streaming.base.storage.download import CloudDownloader

        def before_pause(state: tenacity.RetryCallState) -> None:
            error = state.outcome and state.outcome.exception()
            log.warning("cannot download %s (%s); trying again in %g s", url, error, state.upcoming_sleep)
            path.unlink(missing_ok=True)

        url = f"{self._url}/{name}"
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_exponential(0.5, max=LONGEST_PAUSE_SECONDS),
            stop=tenacity.stop_before_delay(patience),
            before_sleep=before_pause,
            reraise=True,
        )
        try:
            retrying(CloudDownloader.direct_download, url, str(path))
        except Exception as error:  # Each store's client has its own types.
            raise UserError(f"cannot download {url}: {error}") from None


def _may_pass(error: BaseException) -> bool:
    from botocore.exceptions import ClientError, NoCredentialsError, ParamValidationError

    if isinstance(error, ClientError):
        return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") not in (401, 403, 404)
    permanent = FileNotFoundError | ValueError | ImportError | NoCredentialsError | ParamValidationError
    return isinstance(error, Exception) and not isinstance(error, permanent)
