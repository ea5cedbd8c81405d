"""The rows of each kind of file, streamed and numbered from 1.

A row is a parsed value, a `Document`, something that a worker will `parse`, or the `BadRecord` in its place.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, Literal, TextIO

from fsspec.compression import compr

from hive_mega.data.faults import LFS_START, MAX_RECORD_BYTES, BadRecord, Reason
from hive_mega.data.reading.bundles import folder_bundles, tar_bundles
from hive_mega.data.reading.json_rows import Rows, json_rows
from hive_mega.data.records import Document
from hive_mega.errors import UserError

Kind = Literal["json", "csv", "parquet", "arrow", "tar", "text", "folder"]
KINDS: dict[str, Kind] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".tar", ".tgz"), "tar"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
}
COMPRESSIONS = {".gz": "gzip", ".tgz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
MISNAMED = {
    LFS_START: "is a Git LFS pointer, not the data; run `git lfs pull`",
    b"\xff\xfe": "is in UTF-16; save it as UTF-8",
    b"\xfe\xff": "is in UTF-16; save it as UTF-8",
    b"\x1f\x8b": "is compressed with gzip; end its name in .gz",
    b"PK\x03\x04": "is a zip file or a workbook; unpack it, or save it as CSV. Zipped images are --images",
}
NO_DELIMITER = "\x1f"  # For a table of one column, whose cells may hold commas.
WHOLLY_QUOTED = re.compile(r'"([^"]|"")*"\n?')
TABLE_ROWS = 32  # Few, since each may hold images.
TEXT_BLOCK = 2**18  # Characters.


def kind_of(path: Path) -> Kind | None:
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] or [""]
    return KINDS.get(suffixes[-1]) or (KINDS.get(suffixes[0]) if suffixes[-1] in COMPRESSIONS else None)


def kind_of_content(path: Path) -> Kind:
    """Rows of JSON come under any name."""
    if (kind := kind_of(path) or "json") == "text":
        with _explained(path), _open_text(path) as file, suppress(ValueError, RecursionError):
            first = file.readline(MAX_RECORD_BYTES)
            return "json" if first.startswith(("{", "[")) and '"' in first and json.loads(first) else kind
    return kind


def check_start(path: Path) -> None:
    with _explained(path), _open(path) as file:
        start = file.read(64)
    if not start:
        raise UserError(f"the input {path} is empty")
    for magic, complaint in MISNAMED.items():
        if start.startswith(magic):
            raise UserError(f"{path} {complaint}")


def read_rows(path: Path, kind: Kind) -> Rows:
    with _explained(path):
        match kind:
            case "json":
                yield from json_rows(partial(_open_text, path))
            case "csv":
                yield from _csv_rows(path)
            case "text":
                yield from enumerate(_text_blocks(path), 1)
            case "folder":
                yield from enumerate(folder_bundles(path), 1)
            case "tar":
                with _open(path) as file:
                    yield from enumerate(tar_bundles(file, path.suffix.lower() not in COMPRESSIONS), 1)
            case _:
                yield from enumerate(_table_rows(path, kind), 1)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each decompressor and parser has types of its own.
        raise UserError(f"cannot read {path}: {' '.join(str(error).split())}") from None


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as stored, compr[COMPRESSIONS.get(path.suffix.lower())](stored, mode="rb") as file:
        yield file


@contextmanager
def _open_text(path: Path, errors: str = "surrogateescape") -> Iterator[TextIO]:
    """Undecodable bytes survive to the row that holds them, so that only this row is refused."""
    with _open(path) as file, io.TextIOWrapper(file, "utf-8-sig", errors) as text:
        yield text


def _csv_rows(path: Path) -> Rows:
    """Numbered as a spreadsheet shows them. Cells stay text, so that 007 is not 7."""
    csv.field_size_limit(MAX_RECORD_BYTES)
    with _open_text(path) as file:
        first = file.readline(MAX_RECORD_BYTES)
        delimiter = max(NO_DELIMITER + ",\t;|", key=first.count)
        lines = chain([first], _quoted(file, first.count("\t")) if delimiter == "\t" else file)
        reader = csv.reader(lines, delimiter=delimiter, strict=True)
        try:
            header = [name.strip() or f"column {place}" for place, name in enumerate(next(reader), 1)]
            for name in (name for name, times in Counter(header).items() if times > 1):
                raise ValueError(f"the column '{name}' is there twice")
            for number, cells in enumerate(reader, 2):
                if not any(map(str.strip, cells)) or cells == header:
                    continue
                fault = f"{len(cells)} cells under the {len(header)} names of line 1, {first.strip()[:100]}"
                fits = len(cells) <= len(header) or not any(cells[len(header) :])
                yield (
                    number,
                    dict(zip(header, cells, strict=False)) if fits else BadRecord(Reason.MALFORMED, fault),
                )
        except csv.Error as error:
            raise ValueError(f"line {reader.line_num} has a stray quote: {error}") from None


def _quoted(lines: Iterator[str], tabs: int) -> Iterator[str]:
    """Most TSV files quote nothing, so a whole row's cell may well start with a quote of its own."""
    is_open = False
    for line in lines:
        cells = line.split("\t")
        goes_on = cells[-1].startswith('"') and cells[-1].count('"') % 2
        if is_open or len(cells) != tabs + 1 or goes_on:
            is_open ^= line.count('"') % 2 == 1
            yield line
        else:
            yield "\t".join(
                '"' + cell.removesuffix("\n").replace('"', '""') + '"'
                if cell.startswith('"') and not WHOLLY_QUOTED.fullmatch(cell)
                else cell
                for cell in cells
            )


def _text_blocks(path: Path) -> Iterator[Document]:
    """A file is one document, which is handed on in blocks of whole lines."""
    with _open_text(path, errors="strict") as file:  # Or one byte would cost a block's many lines.
        block = file.read(TEXT_BLOCK) + file.readline(TEXT_BLOCK)
        while block:
            following = file.read(TEXT_BLOCK) + file.readline(TEXT_BLOCK)
            yield Document(block, ends=not following, is_file=True)
            block = following


def _table_rows(path: Path, kind: Kind) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    with _open(path) as file:
        is_random_access = file.read(6) == b"ARROW1"
        file.seek(0)
        if kind == "parquet":
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            schema, batches = table.schema_arrow, table.iter_batches(TABLE_ROWS, use_threads=False)
        elif is_random_access:
            reader = ipc.open_file(file)
            schema, batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = ipc.open_stream(file)
            schema = batches.schema
        classes = _class_names(schema.metadata or {})
        for batch in batches:
            for first in range(0, len(batch), TABLE_ROWS):
                for row in batch.slice(first, TABLE_ROWS).to_pylist():
                    yield row | {name: each.get(row[name]) for name, each in classes.items() if name in row}


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """`datasets` stores a class as its number, and the names with the schema."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return {
        name: dict(enumerate(feature["names"]))
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
