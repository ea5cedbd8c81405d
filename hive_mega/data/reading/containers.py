"""The rows of each kind of file, streamed and numbered from 1.

A row is a parsed value, a `Document`, something that a worker will `parse`, or the `BadRecord` in its place.
"""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, TextIO

from fsspec.compression import compr
from more_itertools import mark_ends

from hive_mega.data.encoding.faults import LFS_START, MAX_RECORD_BYTES
from hive_mega.data.encoding.records import Document
from hive_mega.data.reading.bundles import folder_bundles, tar_bundles
from hive_mega.data.reading.csv_rows import csv_rows
from hive_mega.data.reading.json_rows import Rows, json_rows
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
                with _open_text(path) as text:
                    yield from csv_rows(text)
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


def _text_blocks(path: Path) -> Iterator[Document]:
    """A file is one document, which is handed on in blocks of whole lines."""
    with _open_text(path, errors="strict") as file:  # Or one byte would cost a block's many lines.
        blocks = iter(lambda: file.read(TEXT_BLOCK) + file.readline(TEXT_BLOCK), "")
        for _, is_last, block in mark_ends(blocks):
            yield Document(block, ends=is_last, is_file=True)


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
