"""The same rows in each layout that preprocessing reads. Each writer returns the words after --input."""

import csv
import gzip
import io
import json
import shutil
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from more_itertools import chunked, peekable
from pyarrow import parquet

Rows = Iterable[dict[str, Any]]  # LLaVA's.
SHARD_ROWS = 10_000  # As img2dataset writes them.


class Plain(NamedTuple):
    image: str
    question: str
    answer: str


def _plain(rows: Rows) -> Iterator[Plain]:
    return (Plain(row["image"], *(turn["value"] for turn in row["conversations"])) for row in rows)


@cache
def _content(image: Path) -> bytes:
    return image.read_bytes()


def _llava(folder: Path, images: Path, rows: Rows) -> list[object]:
    with (folder / "rows.json").open("w") as file:
        file.writelines(("," if n else "[") + json.dumps(row) for n, row in enumerate(rows))
        file.write("]")
    return [folder, "--images", images]


def _lines(keys: tuple[str, ...], name: str, folder: Path, images: Path, rows: Rows) -> list[object]:
    with gzip.open(folder / name, "wt", 1) if name.endswith(".gz") else (folder / name).open("w") as file:
        file.writelines(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in _plain(rows))
    return [folder, "--images", images]


def _zipped(folder: Path, images: Path, rows: Rows) -> list[object]:
    return [*_llava(folder, images, rows)[:-1], shutil.make_archive(str(images), "zip", images)]


def _csv(folder: Path, images: Path, rows: Rows) -> list[object]:
    with (folder / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerow(("file_name", "text"))
        csv.writer(file).writerows((row.image, row.answer) for row in _plain(rows))
    return [folder, "--images", images]


def _table(name: str, folder: Path, images: Path, rows: Rows) -> list[object]:
    def as_row(row: Plain) -> dict[str, Any]:
        image = {"bytes": _content(images / row.image), "path": row.image}
        return {"images": [image], "texts": [{"user": row.question, "assistant": row.answer}]}

    tables = peekable(map(pa.Table.from_pylist, chunked(map(as_row, _plain(rows)), 1000)))
    create = pa.ipc.new_stream if name.endswith(".arrow") else parquet.ParquetWriter
    with create(folder / name, tables.peek().schema) as writer:
        for table in tables:
            writer.write_table(table)
    return [folder]


def _img2dataset(in_tars: bool, folder: Path, images: Path, rows: Rows) -> list[object]:
    for number, shard in enumerate(chunked(_plain(rows), SHARD_ROWS)):
        files: dict[str, bytes] = {}
        for key, row in enumerate(shard):
            files |= {f"{key}.jpg": _content(images / row.image), f"{key}.txt": row.answer.encode()}
            files[f"{key}.json"] = json.dumps({"key": key, "caption": row.answer}).encode()
        (_write_tar if in_tars else _write_folder)(folder / f"{number:05}", files)
    return [folder]


def _write_tar(path: Path, files: dict[str, bytes]) -> None:
    with tarfile.open(path.with_suffix(".tar"), "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _write_folder(path: Path, files: dict[str, bytes]) -> None:
    path.mkdir()
    for name, content in files.items():
        (path / name).write_bytes(content)


def _text(as_file: bool, folder: Path, _images: Path, rows: Rows) -> list[object]:
    with (folder / ("all.txt" if as_file else "rows.jsonl")).open("w") as file:
        file.writelines(
            f"{row.answer if as_file else json.dumps({'text': row.answer})}\n" for row in _plain(rows)
        )
    return [folder]


LAYOUTS: dict[str, Callable[[Path, Path, Rows], list[object]]] = {
    "llava": _llava,
    "alpaca": partial(_lines, ("image", "instruction", "output"), "rows.jsonl"),
    "prompt_completion_gz": partial(_lines, ("image", "prompt", "completion"), "rows.jsonl.gz"),
    "zipped_images": _zipped,
    "imagefolder_csv": _csv,
    "cauldron_parquet": partial(_table, "rows.parquet"),
    "arrow": partial(_table, "rows.arrow"),
    "img2dataset_tars": partial(_img2dataset, True),
    "img2dataset_files": partial(_img2dataset, False),
    "text_column": partial(_text, False),
    "text_file": partial(_text, True),
}
