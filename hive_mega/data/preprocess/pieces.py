"""The first pass of preprocessing: each chunk of rows is checked, encoded and kept as a piece.

A piece is a .bin file of the samples' columns and images, and a .json file that describes them. The latter is
written last, so a piece that has one is whole and is not made again.
"""

import io
import os
import struct
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from more_itertools import constrained_batches
from pydantic import BaseModel
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from hive_mega.data.encoding.chat import ChatTemplate
from hive_mega.data.encoding.faults import BadRecord
from hive_mega.data.encoding.images import checked_size, decode_image
from hive_mega.data.encoding.records import USER, Document, Record
from hive_mega.data.encoding.sample import Encoding, StoredSample, encode_record
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.data.format import COLUMNS, checksum, grids_of, to_columns
from hive_mega.data.reading.input_file import InputFile
from hive_mega.data.reading.json_rows import JsonText
from hive_mega.files import write_atomically

CHUNK_ROWS = 256
CHUNK_ROWS_WITH_IMAGES = 64
CHUNK_CHARACTERS = 2**21
EMBEDDING_KINDS = ("parquet", "arrow", "tar")
OFFSET = struct.Struct("<Q")  # Of an image in its piece.
CUT, LOSSY = "cut", "characters lost"


class Task(NamedTuple):
    """One of several jobs that share the input."""

    number: int = 0
    total: int = 1

    @property
    def name(self) -> str:
        return f"task-{self.number}-of-{self.total}"


class Chunk(NamedTuple):
    name: str
    file: InputFile
    first_position: int
    rows: Sequence[tuple[int, Any]]


class Note(BaseModel):
    """A row that was skipped, or that lost something."""

    file: str
    row: int
    skipped: bool
    reason: str
    detail: str


class Entry(NamedTuple):
    tokens: int
    supervised: int
    tiles: int
    checksum: int
    offset: int
    column_sizes: list[int]
    images: list[tuple[int, int]]  # Each file's hash and size.
    identities: list[int]  # Hashes of what may not be on both sides of a split.


class Piece(BaseModel):
    name: str
    read: int
    left_out: int = 0
    repeated: int = 0
    split: int = 0  # Samples past each document's first.
    unused_fields: Counter[str] = Counter()
    notes: list[Note] = []
    entries: list[Entry] = []

    @property
    def file_number(self) -> int:
        return int(self.name.partition("-")[0])

    @staticmethod
    def load(folder: Path, name: str) -> "Piece":
        return Piece.model_validate_json((folder / f"{name}.json").read_bytes())


def chunks_of(files: Sequence[InputFile], task: Task) -> Iterator[Chunk]:
    """This task's chunks. Files with images inside are dealt whole, so that only one task reads each."""
    for file_number, file in enumerate(files):
        whole = file.kind in EMBEDDING_KINDS
        if whole and file_number % task.total != task.number:
            continue
        size, position = CHUNK_ROWS_WITH_IMAGES if whole else CHUNK_ROWS, 0
        batches = constrained_batches(file.rows(), CHUNK_CHARACTERS, size, _characters, strict=False)
        for number, rows in enumerate(batches):
            if whole or (file_number + number) % task.total == task.number:
                # Names sort in input order, whichever task made them.
                yield Chunk(f"{file_number:06}-{number:07}-{task.name}", file, position, rows)
            position += len(rows)


@dataclass
class PieceMaker:
    folder: Path
    tokenizer: Tokenizer
    encoding: Encoding
    holds_out: bool

    def __post_init__(self) -> None:
        self.template = ChatTemplate(self.tokenizer)

    def __call__(self, chunk: Chunk) -> Piece:
        description = self.folder / f"{chunk.name}.json"
        if description.exists():
            return Piece.load(self.folder, chunk.name)
        with description.with_suffix(".bin").open("wb") as output:
            piece = _PieceWriter(self, chunk, output).write()
        write_atomically(description, piece.model_dump_json())
        return piece


class _PieceWriter:
    """An image that several of its rows use is checked and written once."""

    def __init__(self, maker: PieceMaker, chunk: Chunk, output: BinaryIO) -> None:
        self.maker, self.chunk, self.output = maker, chunk, output
        self.piece = Piece(name=chunk.name, read=len(chunk.rows))
        self.encoding = replace(maker.encoding, max_tiles=chunk.file.max_tiles or maker.encoding.max_tiles)
        self._sizes: dict[bytes, tuple[int, int]] = {}  # These three by the file's digest.
        self._pixels: dict[bytes, int] = {}
        self._offsets: dict[bytes, int] = {}

    def write(self) -> Piece:
        piece, file = self.piece, self.chunk.file
        for position, (number, row) in enumerate(self.chunk.rows, self.chunk.first_position):
            if not (copies := file.copies(position)):
                piece.left_out += 1
                continue
            try:
                record = file.record(row)
                entries = (
                    self._document(record) if isinstance(record, Document) else [self._talk(number, record)]
                )
            except BadRecord as fault:
                self._note(number, fault.reason, fault.detail, skipped=True)
                continue
            piece.entries += entries * copies
            piece.repeated += len(entries) * (copies - 1)
            piece.split += len(entries) - 1
            self._count_losses(number, record)
        return piece

    def _talk(self, number: int, record: Record) -> Entry:
        whole = encode_record(record, self.maker.template, self.encoding, self._measure)
        sample = whole.shortened(self.encoding, self.maker.tokenizer.special.image)
        if len(sample.tokens.ids) < len(whole.tokens.ids):
            self._note(number, CUT, f"from {len(whole.tokens.ids)} to {len(sample.tokens.ids)} tokens")
        if not self.maker.holds_out:
            return self._append(sample, [])
        questions = [_identity(text) for role, text in record.messages if role == USER]
        pictures = [self._pixels[xxh3_128_digest(image)] for image in sample.images]
        return self._append(sample, pictures or questions)

    def _document(self, document: Document) -> list[Entry]:
        """A row's stays on one side of a split. A text file may be all the data, so it is split anywhere."""
        whole = [_identity(document.text)] if self.maker.holds_out and not document.is_file else []
        parts = list(self.maker.template.encode_document(document, self.encoding.max_tokens))
        return [
            self._append(StoredSample(part, [], []), whole or [xxh3_64_intdigest(part.ids.tobytes())])
            for part in parts
        ]

    def _measure(self, image: bytes) -> tuple[int, int]:
        if (key := xxh3_128_digest(image)) not in self._sizes:
            if self.maker.holds_out:
                seen = decode_image(image)
                self._pixels[key] = xxh3_64_intdigest(seen.tobytes(), seed=seen.width)
            self._sizes[key] = seen.size if self.maker.holds_out else checked_size(image)
        return self._sizes[key]

    def _append(self, sample: StoredSample, identities: list[int]) -> Entry:
        columns, keys = to_columns(sample), [xxh3_128_digest(image) for image in sample.images]
        for key, image in zip(keys, sample.images, strict=True):
            if key not in self._offsets:
                self._offsets[key] = self.output.tell()
                self.output.write(image)
        written = columns | {"images": b"".join(OFFSET.pack(self._offsets[key]) for key in keys)}
        return Entry(
            tokens=len(sample.tokens.ids),
            supervised=int(np.count_nonzero(sample.tokens.supervised)),
            tiles=sum(grid.tiles for grid in sample.grids),
            checksum=checksum(columns),
            offset=self.output.tell(),
            column_sizes=[self.output.write(written[name]) for name in COLUMNS],
            images=[
                (int.from_bytes(key[:8]), len(image)) for key, image in zip(keys, sample.images, strict=True)
            ],
            identities=identities,
        )

    def _count_losses(self, number: int, record: Record | Document) -> None:
        self.piece.unused_fields.update(record.unused)
        texts = [record.text] if isinstance(record, Document) else [text for _, text in record.messages]
        if lost := self.maker.tokenizer.lost_characters("".join(texts)):
            self._note(number, LOSSY, f"the tokenizer has no {''.join(sorted(lost)[:10])!a}")

    def _note(self, number: int, reason: str, detail: str, skipped: bool = False) -> None:
        file = str(self.chunk.file.path)
        self.piece.notes.append(Note(file=file, row=number, skipped=skipped, reason=reason, detail=detail))


def read_columns(folder: Path, name: str, offset: int, column_sizes: Sequence[int]) -> dict[str, bytes]:
    descriptor = os.open(f"{folder}/{name}.bin", os.O_RDONLY)  # A buffered file costs more than the reads.
    try:
        read = io.BytesIO(os.pread(descriptor, sum(column_sizes), offset)).read
        columns = dict(zip(COLUMNS, map(read, column_sizes), strict=True))
        places = zip(grids_of(columns), OFFSET.iter_unpack(columns["images"]), strict=True)
        return columns | {"images": b"".join(os.pread(descriptor, size, at) for (*_, size), (at,) in places)}
    finally:
        os.close(descriptor)


def _characters(numbered_row: tuple[int, Any]) -> int:
    _, row = numbered_row
    return len(row.text) if isinstance(row, JsonText | Document) else 0


def _identity(text: str) -> int:
    return xxh3_64_intdigest(" ".join(unicodedata.normalize("NFC", text).casefold().split()).encode())
