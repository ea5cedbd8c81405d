"""One preprocessed data set, read by index. Every byte is checked before it is used."""

import io
import json
import struct
from functools import cached_property
from pathlib import Path

import numpy as np

from hive_mega.config import DataConfig
from hive_mega.data.encoding.sample import Sample
from hive_mega.data.encoding.style import ChatStyle
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.data.format import (
    COLUMNS,
    FORMAT_VERSION,
    LENGTH_ENTRY,
    MANIFEST,
    FileEntry,
    Manifest,
    ShardEntry,
    checksum,
    digest,
    from_columns,
    require_streaming,
    with_own_images,
)
from hive_mega.data.stores import Damaged, FolderStore, RemoteStore
from hive_mega.errors import UserError


class Dataset:
    def __init__(self, location: str, config: DataConfig) -> None:
        require_streaming()
        self.location = location
        self.is_remote = "://" in location
        self._store = RemoteStore(location, config) if self.is_remote else FolderStore(location)
        self.manifest = self._parse_manifest(self._store.manifest())
        if isinstance(self._store, FolderStore):
            for shard in self.manifest.shards:
                self._store.check(shard)
        self.shard_sizes = [shard.samples for shard in self.manifest.shards]
        self._first_ids = np.cumsum([0, *self.shard_sizes])
        self.lengths = self._load_lengths()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Sample:
        number = int(np.searchsorted(self._first_ids, index, side="right")) - 1
        shard, position = self.manifest.shards[number], index - int(self._first_ids[number])
        expected = int(self.lengths["checksum"][index])
        columns = self._store.read(shard, lambda path: _read_columns(path, shard, position, expected))
        return from_columns(columns).with_tiles(self.manifest.encoding)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        file, style = self.manifest.tokenizer, self.manifest.style
        parsed = ChatStyle.parse(self._read_whole(style), f"{self.location}/{style.name}") if style else None
        return Tokenizer.parse(self._read_whole(file), file.name, parsed)

    def bytes_in_window(self, window: int) -> int:
        """About the size of the shards that a shuffle window draws on, with a partial one at each end."""
        sizes = [shard.size for shard in self.manifest.shards]
        return sum(sizes) * window // len(self) + 2 * max(sizes)

    def _parse_manifest(self, content: bytes) -> Manifest:
        try:
            values = json.loads(content)
            if values["version"] > FORMAT_VERSION:
                raise UserError(
                    f"{self.location} has format version {values['version']}; upgrade hive-mega to open it"
                )
            return Manifest.model_validate(values)
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.location}/{MANIFEST} is damaged") from None

    def _load_lengths(self) -> np.ndarray:
        try:
            lengths = np.load(io.BytesIO(self._read_whole(self.manifest.lengths)), allow_pickle=False)
            if lengths.dtype == LENGTH_ENTRY and lengths.shape == (self._first_ids[-1],):
                return lengths
        except ValueError:
            pass
        raise UserError(f"the length index of {self.location} does not describe its shards")

    def _read_whole(self, file: FileEntry) -> bytes:
        def read(path: Path) -> bytes:
            content = path.read_bytes()
            if digest(content) != file.digest:
                raise Damaged
            return content

        return self._store.read(file, read)


def _read_columns(path: Path, shard: ShardEntry, position: int, expected: int) -> dict[str, bytes]:
    from streaming.base.format import FileInfo, MDSReader

    reader = MDSReader(
        dirname=str(path.parent),
        split=None,
        column_encodings=["bytes"] * len(COLUMNS),
        column_names=list(COLUMNS),
        column_sizes=[None] * len(COLUMNS),
        compression=None,
        hashes=[],
        raw_data=FileInfo(path.name, shard.size, {}),
        samples=shard.samples,
        size_limit=None,
        zip_data=None,
    )
    try:
        with np.errstate(over="raise"):
            columns = with_own_images(reader.get_item(position), reader.get_item)
    except (ValueError, IndexError, ArithmeticError, struct.error):
        raise Damaged from None
    if checksum(columns) != expected:
        raise Damaged
    return columns
