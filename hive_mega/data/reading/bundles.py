"""Samples that are several files of one stem: WebDataset's tars, and images with captions beside them."""

import io
import os
import re
import shutil
import tarfile
import tempfile
from array import array
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np

from hive_mega.data.encoding.faults import MAX_RECORD_BYTES, OVERSIZED, BadRecord, Reason
from hive_mega.data.reading.fields import Fields
from hive_mega.data.reading.image_sources import IMAGE_SUFFIXES
from hive_mega.data.reading.json_rows import JsonText
from hive_mega.data.reading.row_images import IMAGES
from hive_mega.data.reading.rows import CONVERSATIONS
from hive_mega.data.reading.turns import ANSWERS, QUESTIONS, as_images

TEXT_SUFFIXES = (".txt", ".caption")
SIDECAR_SUFFIXES = (*TEXT_SUFFIXES, ".json")
FEW_SIDECARS = 10


class Bundle(NamedTuple):
    """Its files by name, in their order. A name in place of the bytes is read when it is needed."""

    files: Mapping[str, bytes | str]

    def parse(self) -> dict[str, Any]:
        row: dict[str, Any] = {}
        images = {name: each for name, each in self.files.items() if name.lower().endswith(IMAGE_SUFFIXES)}
        others = {name: each for name, each in self.files.items() if name not in images}
        texts = [name for name in others if name.lower().endswith(TEXT_SUFFIXES)]
        for name, content in sorted(others.items(), key=lambda item: item[0] not in texts):
            *_, middle, kind = name.lower().split(".") if "." in name else ("", name)
            if kind == "json":
                described = JsonText(content).parse()
                found = described if isinstance(described, dict) else {"conversations": described}
            elif name in texts and isinstance(content, bytes):  # Several, such as 1.question.txt, go by name.
                text = content.decode("utf-8-sig", "surrogateescape").strip()
                found = {middle if len(texts) > 1 or middle in (*QUESTIONS, *ANSWERS) else "caption": text}
            else:
                found = {kind: content}
            for key, value in found.items():
                differs = key in row and str(row[key]).strip() != str(value).strip()
                row[f"{key} of a second file" if differs else key] = value
        fields = Fields(row)
        if images:
            names = as_images(fields.take(*IMAGES))
            row = {key: value for key, value in row.items() if key.lower() not in IMAGES}
            return _with_members(row, images, names)
        if fields.peek(*CONVERSATIONS, *QUESTIONS, *IMAGES, "text") is None:
            raise BadRecord(Reason.MISSING_IMAGE, f"{next(iter(self.files))} has no image beside it")
        return row


def tar_bundles(file: IO[bytes], seeks_cheaply: bool) -> Iterator[Bundle | BadRecord]:
    """Members whose names agree up to the first dot are one sample, wherever they lie."""
    names, places = bytearray(), array("q")  # Compact, since a tar may have millions.
    with tarfile.open(fileobj=file, mode="r:") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            folder, _, name = member.name.removeprefix("./").rpartition("/")
            if not member.isdir() and not name.startswith("."):
                spelled, size = name.encode(errors="surrogateescape"), member.size if member.isfile() else 0
                stem = hash((folder, name.partition(".")[0]))
                places.extend((stem, member.offset_data, size, len(names), len(names) + len(spelled)))
                names += spelled
        # tarfile takes a cut or damaged header for the end of the archive.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("the archive is truncated or damaged")
    table = np.frombuffer(places, np.int64).reshape(-1, 5)
    _, firsts, samples = np.unique(table[:, 0], return_index=True, return_inverse=True)
    order = np.argsort(firsts[samples], kind="stable")
    with tempfile.TemporaryFile() as unpacked:
        if not seeks_cheaply and (np.diff(order) < 0).any():
            file.seek(0)
            shutil.copyfileobj(file, unpacked)
            file = unpacked
        for _, members in groupby((table[index].tolist() for index in order), key=lambda place: place[0]):
            yield _read_bundle(file, [(names[a:b].decode(errors="replace"), *at) for _, *at, a, b in members])


def folder_bundles(folder: Path) -> Iterator[Bundle | BadRecord]:
    names = [file.name for file in folder.iterdir() if not file.name.startswith(".")]
    for members in bundled_names(folder, names):
        files = {
            name: _read_sidecar(f"{folder}/{name}") if name.lower().endswith(SIDECAR_SUFFIXES) else name
            for name in members
        }
        is_oversized = any(len(content) > MAX_RECORD_BYTES for content in files.values())
        yield BadRecord(Reason.TOO_LARGE, f"{members[0]}: {OVERSIZED}") if is_oversized else Bundle(files)


def bundled_names(folder: Path, names: list[str]) -> list[list[str]]:
    """A folder's images with their sidecars, by sample, if at least half the samples have one."""
    images = [name for name in names if name.lower().endswith(IMAGE_SUFFIXES)]
    sidecars = [name for name in names if name.lower().endswith(SIDECAR_SUFFIXES)]
    if len(sidecars) <= FEW_SIDECARS:  # A table of rows may have a picture's name.
        sidecars = [name for name in sidecars if not _holds_rows(folder / name)]
    for stem in (stem_of, lambda name: name.partition(".")[0]) if images and sidecars else ():
        stems = {*map(stem, images)}
        paired = [name for name in sidecars if stem(name) in stems]
        if 2 * len({*map(stem, paired)}) >= len(stems):
            ordered = sorted(images + paired, key=lambda name: (stem(name), name))
            return [[*members] for _, members in groupby(ordered, stem)]
    return []


def stem_of(name: str) -> str:
    """The same for a.png, a.txt and a.png.txt."""
    stem = name.rpartition(".")[0]
    return stem.rpartition(".")[0] if stem.lower().endswith(IMAGE_SUFFIXES) else stem


def _read_sidecar(path: str) -> bytes:
    """At most one byte past the limit."""
    with io.FileIO(path) as file:
        return file.read(min(os.fstat(file.fileno()).st_size, MAX_RECORD_BYTES + 1))


def _holds_rows(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n")
    is_turns = re.match(rb'\[\s*\{\s*"(role|from)"', start)
    return path.suffix == ".json" and start.startswith(b"[") and not is_turns


def _read_bundle(file: IO[bytes], members: list[tuple[Any, ...]]) -> Bundle | BadRecord:
    files = {}
    for name, offset, size in members:
        if size > MAX_RECORD_BYTES:
            return BadRecord(Reason.TOO_LARGE, f"{name}: {OVERSIZED}")
        if name in files:
            return BadRecord(Reason.MALFORMED, f"the archive has {name} twice")
        file.seek(offset)
        files[name] = file.read(size)
    return Bundle(files)


def _with_members(row: dict[str, Any], images: dict[str, Any], names: list[Any]) -> dict[str, Any]:
    """In the order that the row names them; else by the numbers in their names; else as they lie."""

    def members_named(text: str) -> list[str]:
        base = PurePosixPath(text).name
        return [name for name in images if name == base or name.endswith(f".{base}")]

    def numbers(name: str) -> list[int]:
        return [int(digits) for digits in re.findall(r"\d{1,18}", name.rpartition(".")[0])]

    if len(images) == 1 and not names:
        return row | {"images": [*images.values()]}
    names = names or [*_inline_names(row)]
    found = [members_named(str(name))[:1] for name in names]
    if all(found) and {name for [name] in found} == images.keys():
        return row | {"images": [images[name] for [name] in found]}
    if names and (len(names) != len(images) or any(found)):
        raise BadRecord(Reason.MISSING_IMAGE, f"the row names {names}, and the files are {[*images]}")
    return row | {"images": [images[name] for name in sorted(images, key=numbers)]}


def _inline_names(value: Any) -> Iterator[str]:
    """Of the images in a row's turns."""
    if isinstance(value, dict):
        for key in ("image", "image_url", "url", "path", "value") if "type" in value else ():
            if isinstance(name := value.get(key), str) and name.lower().endswith(IMAGE_SUFFIXES):
                yield name
        if isinstance(address := value.get("image_url"), dict):
            yield str(address.get("url"))
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from _inline_names(inner)
