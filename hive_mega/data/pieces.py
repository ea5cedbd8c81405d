"""The first pass of preprocessing: each chunk of rows is checked, encoded and kept as a piece.

A piece is a .bin file of the samples' columns and a .json file that describes them. The latter is
written last, so a piece that has one is whole and is not made again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from more_itertools import chunked
from pydantic import BaseModel

from hive_mega.data.chat import ChatTemplate
from hive_mega.data.containers import embeds_images, read_rows
from hive_mega.data.faults import BadRecord
from hive_mega.data.inputs import InputFile
from hive_mega.data.layout import COLUMNS, checksum, to_columns
from hive_mega.data.sample import Encoding, StoredSample, encode_record
from hive_mega.data.tokenizer import Tokenizer
from hive_mega.files import write_atomically

CHUNK_ROWS = 256
CHUNK_ROWS_WITH_IMAGES = 64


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
    rows: list[tuple[int, Any]]


class Note(BaseModel):
    """A row that was skipped or cut."""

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
    identities: list[int]  # hashes of the images, or of the text where there is none


class Piece(BaseModel):
    name: str
    read: int
    left_out: int = 0
    repeated: int = 0
    notes: list[Note] = []
    entries: list[Entry] = []

    @staticmethod
    def load(folder: Path, name: str) -> "Piece":
        return Piece.model_validate_json((folder / f"{name}.json").read_bytes())


def chunks_of(files: Sequence[InputFile], task: Task) -> Iterator[Chunk]:
    """This task's chunks. Files with images inside are dealt whole, so that only one task reads each."""
    for file_number, file in enumerate(files):
        whole = embeds_images(file.path)
        if whole and file_number % task.total != task.number:
            continue
        size = CHUNK_ROWS_WITH_IMAGES if whole else CHUNK_ROWS
        for number, rows in enumerate(chunked(read_rows(file.path), size)):
            if whole or (file_number + number) % task.total == task.number:
                # Names sort in input order, whichever task made them.
                yield Chunk(f"{file_number:06}-{number:07}-{task.name}", file, number * size, rows)


@dataclass
class PieceMaker:
    folder: Path
    tokenizer: Tokenizer
    encoding: Encoding

    def __post_init__(self) -> None:
        self._template = ChatTemplate(self.tokenizer)

    def __call__(self, chunk: Chunk) -> Piece:
        description = self.folder / f"{chunk.name}.json"
        if description.exists():
            return Piece.load(self.folder, chunk.name)
        piece = Piece(name=chunk.name, read=len(chunk.rows))
        with description.with_suffix(".bin").open("wb") as output:
            for position, (number, row) in enumerate(chunk.rows, chunk.first_position):
                if not (copies := chunk.file.copies(position)):
                    piece.left_out += 1
                elif sample := self._encode(chunk.file, number, row, piece.notes):
                    piece.entries += [_append(sample, output)] * copies
                    piece.repeated += copies - 1
        write_atomically(description, piece.model_dump_json())
        return piece

    def _encode(self, file: InputFile, number: int, row: Any, notes: list[Note]) -> StoredSample | None:
        def note(reason: str, detail: str, *, skipped: bool) -> None:
            notes.append(Note(file=str(file.path), row=number, skipped=skipped, reason=reason, detail=detail))

        encoding = replace(self.encoding, max_tiles=file.max_tiles) if file.max_tiles else self.encoding
        try:
            whole = encode_record(file.record(row), self._template, encoding)
            sample = whole.shortened(encoding.max_tokens, self.tokenizer.special.image_end)
        except BadRecord as fault:
            note(fault.reason, fault.detail, skipped=True)
            return None
        if len(sample.tokens.ids) < len(whole.tokens.ids):
            note("cut", f"from {len(whole.tokens.ids)} to {len(sample.tokens.ids)} tokens", skipped=False)
        return sample


def _append(sample: StoredSample, output: BinaryIO) -> Entry:
    columns = to_columns(sample)
    return Entry(
        tokens=len(sample.tokens.ids),
        supervised=int(np.count_nonzero(sample.tokens.supervised)),
        tiles=sum(grid.tiles for grid in sample.grids),
        checksum=checksum(columns),
        offset=output.tell(),
        column_sizes=[output.write(columns[name]) for name in COLUMNS],
        identities=[xxhash.xxh3_64_intdigest(part) for part in sample.images or [columns["input_ids"]]],
    )


def read_columns(folder: Path, name: str, offset: int, column_sizes: Sequence[int]) -> dict[str, bytes]:
    with (folder / f"{name}.bin").open("rb") as file:
        file.seek(offset)
        return {column: file.read(size) for column, size in zip(COLUMNS, column_sizes, strict=True)}
