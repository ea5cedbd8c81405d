"""What a preprocessed data set looks like on disk."""

import json
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.util import find_spec
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import xxhash
from pydantic import BaseModel, Field, PositiveInt

from hive_mega.data.encoding.records import Tokens
from hive_mega.data.encoding.sample import Encoding, StoredSample
from hive_mega.data.encoding.style import STYLE_FILE
from hive_mega.data.encoding.tiling import Grid
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.errors import UserError

FORMAT_VERSION = 3  # Version 2 knows only Huginn's template and our tiling, and 1 never shares an image.
MANIFEST = "hive-dataset.json"
MDS_INDEX = "index.json"
LENGTHS = "lengths.npy"
REPORT = "report.json"
NOTES = "skipped-and-cut.jsonl"
VALID_FOLDER = "valid"
UNFINISHED_SUFFIX = ".unfinished"

# Sorted, as MDS stores them. All are raw bytes, and readers never take an encoding from the data set.
COLUMNS = ("grids", "images", "input_ids", "supervised")
SHARED_BYTES = 1024  # A smaller image is not worth reading another row for.
GRID = struct.Struct("<III")
POINTER = struct.Struct("<II")  # A row of the shard, and which of its images.
SHARD_HASH = "xxh128"
LENGTH_ENTRY = np.dtype([("tokens", "<u4"), ("supervised", "<u4"), ("tiles", "<u4"), ("checksum", "<u4")])


class FileEntry(BaseModel):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    size: PositiveInt
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class ShardEntry(FileEntry):
    samples: PositiveInt


class Manifest(BaseModel):
    version: int
    encoding: Encoding
    tokenizer: FileEntry
    style: FileEntry | None = None
    lengths: FileEntry
    shards: Annotated[list[ShardEntry], Field(min_length=1)]


def require_streaming() -> None:
    """It cannot be among our requirements, since it pins a numpy older than our Python."""
    if not find_spec("streaming"):
        raise UserError("data sets need one more package: pip install --no-deps mosaicml-streaming==0.13.0")


def write_index(
    folder: Path, shards: list[dict[str, Any]], lengths: np.ndarray, tokenizer: Tokenizer, encoding: Encoding
) -> None:
    """Complete a folder that already holds the `shards`, which are as MDS describes them."""

    def entry(name: str) -> FileEntry:
        content = (folder / name).read_bytes()
        return FileEntry(name=name, size=len(content), digest=digest(content))

    (folder / MDS_INDEX).write_text(json.dumps({"version": 2, "shards": shards}, sort_keys=True))
    np.save(folder / LENGTHS, lengths)
    tokenizer.save(folder)
    manifest = Manifest(
        version=FORMAT_VERSION
        if tokenizer.style or encoding.family != "hive"
        else 2,  # The oldest that fits.
        encoding=encoding,
        tokenizer=entry(tokenizer.file_name),
        style=entry(STYLE_FILE) if tokenizer.style else None,
        lengths=entry(LENGTHS),
        shards=[_shard_entry(shard) for shard in shards],
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1, exclude_defaults=True))


def _shard_entry(shard: dict[str, Any]) -> ShardEntry:
    file = shard["raw_data"]
    return ShardEntry(
        name=file["basename"], size=file["bytes"], digest=file["hashes"][SHARD_HASH], samples=shard["samples"]
    )


def digest(content: bytes) -> str:
    return xxhash.xxh128_hexdigest(content)


def checksum(columns: Mapping[str, bytes]) -> int:
    state = xxhash.xxh3_64()
    for name in COLUMNS:
        state.update(len(columns[name]).to_bytes(8, "little"))
        state.update(columns[name])
    return state.intdigest() % 2**32


def to_columns(sample: StoredSample) -> dict[str, bytes]:
    grids = [GRID.pack(*grid, len(image)) for grid, image in zip(sample.grids, sample.images, strict=True)]
    return {
        "grids": b"".join(grids),
        "images": b"".join(sample.images),
        "input_ids": sample.tokens.ids.astype("<i4").tobytes(),
        "supervised": sample.tokens.supervised.tobytes(),
    }


def from_columns(columns: Mapping[str, bytes]) -> StoredSample:
    ids = np.frombuffer(columns["input_ids"], "<i4").astype(np.int32)
    tokens = Tokens(ids, np.frombuffer(columns["supervised"], bool).copy())
    return StoredSample(tokens, _images(columns), [Grid(*grid) for *grid, _ in grids_of(columns)])


def grids_of(columns: Mapping[str, bytes]) -> list[tuple[int, int, int]]:
    """Each image's columns, rows and size."""
    return [*GRID.iter_unpack(columns["grids"])]


def sharing_images(rows: Iterable[dict[str, bytes]]) -> Iterator[dict[str, bytes]]:
    """One shard's rows as they are stored. An image that an earlier row holds is a pointer, of size 0."""
    holders: dict[bytes, bytes] = {}
    for row, columns in enumerate(rows):
        pointers = {}
        for number, image in enumerate(_images(columns)):
            if len(image) > SHARED_BYTES:
                own = POINTER.pack(row, number)
                if (holder := holders.setdefault(xxhash.xxh128_digest(image), own)) != own:
                    pointers[number] = (holder, 0)
        yield _replaced(columns, pointers)


def with_own_images(
    stored: dict[str, bytes], read_row: Callable[[int], dict[str, bytes]]
) -> dict[str, bytes]:
    """The inverse, for one row."""
    images = {}
    for number in (number for number, (*_, size) in enumerate(grids_of(stored)) if not size):
        row, which = POINTER.unpack(_images(stored)[number])
        images[number] = (image := _images(read_row(row))[which], len(image))
    return _replaced(stored, images)


def _replaced(columns: dict[str, bytes], images: Mapping[int, tuple[bytes, int]]) -> dict[str, bytes]:
    """With other bytes and sizes for some of its images."""
    if not images:
        return columns
    contents, grids = _images(columns), grids_of(columns)
    for number, (content, size) in images.items():
        contents[number], grids[number] = content, (*grids[number][:2], size)
    return columns | {"grids": b"".join(GRID.pack(*grid) for grid in grids), "images": b"".join(contents)}


def _images(columns: Mapping[str, bytes]) -> list[bytes]:
    sizes = (size or POINTER.size for *_, size in grids_of(columns))
    return [columns["images"][start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
