"""From what the user names (files, folders, globs, InternVL meta files) to the files to read."""

import glob
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from hive_mega.data.containers import SUFFIXES, JsonLine, read_rows, read_whole_object
from hive_mega.data.faults import BadRecord
from hive_mega.data.layout import MANIFEST, UNFINISHED_SUFFIX
from hive_mega.data.records import ImageFolder, Record, parse_record
from hive_mega.errors import UserError
from hive_mega.paths import expanded


@dataclass(frozen=True)
class InputFile:
    path: Path
    images: ImageFolder
    repeat: float = 1.0
    max_tiles: int | None = None

    def record(self, row: Any) -> Record:
        if isinstance(row, BadRecord):
            raise row
        return parse_record(row.parse() if isinstance(row, JsonLine) else row, self.images)

    def copies(self, position: int) -> int:
        """How often the row at this position is used; a fraction picks evenly spaced rows."""
        return math.floor((position + 1) * self.repeat) - math.floor(position * self.repeat)


class _MetaEntry(BaseModel):
    annotation: str
    root: str | None = None
    repeat_time: float = Field(1.0, ge=0, le=1000)
    max_dynamic_patch: PositiveInt | None = None


def find_inputs(
    names: Sequence[str | Path],
    images: Path | None = None,
    allow_outside: bool = False,
    exclude: Sequence[str] = (),
) -> list[InputFile]:
    if images and not images.is_dir():
        raise UserError(f"the image folder {images} does not exist")
    plain: dict[Path, InputFile] = {}
    listed: list[InputFile] = []
    for path in (path for name in names for path in _expand(expanded(name))):
        if not os.access(path, os.R_OK):
            raise UserError(f"cannot read {path}: permission denied, or a broken link")
        if not path.stat().st_size:
            raise UserError(f"the input {path} is empty")
        content = read_whole_object(path)
        if content and any(isinstance(entry, dict) and "annotation" in entry for entry in content.values()):
            listed += (_meta_input(path, *item, images, allow_outside) for item in content.items())
        else:
            folder = ImageFolder((images or path.parent).resolve(), allow_outside)
            plain.setdefault(_identity(path), InputFile(path, folder))
    # A folder may hold a meta file together with the files that it lists.
    for file in listed:
        plain.pop(_identity(file.path), None)
    return _without(exclude, [*listed, *plain.values()])


def read_records(
    names: Sequence[str | Path], images: Path | None = None, allow_outside: bool = False
) -> Iterator[tuple[str, Record | BadRecord]]:
    """Each row's place, with its record or the reason why it has none. Images are not opened."""
    for file in find_inputs(names, images, allow_outside):
        for number, row in read_rows(file.path):
            try:
                yield f"{file.path}:{number}", file.record(row)
            except BadRecord as fault:
                yield f"{file.path}:{number}", fault


def _without(patterns: Sequence[str], files: list[InputFile]) -> list[InputFile]:
    for pattern in patterns:
        if not any(fnmatch(str(file.path), pattern) for file in files):
            raise UserError(f"--exclude {pattern} matches no input; it is matched against the whole path")
    kept = [file for file in files if not any(fnmatch(str(file.path), pattern) for pattern in patterns)]
    if not kept:
        raise UserError("--exclude leaves no input")
    return kept


def _identity(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _expand(name: str) -> list[Path]:
    # A name that exists is never a pattern: real subsets have brackets in their names.
    matches = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
    if not matches:
        raise UserError(f"the input {name} does not exist")
    files = [file for path in map(Path, matches) for file in (_walk(path) if path.is_dir() else [path])]
    if not files:
        raise UserError(f"{name} holds no file ending in {', '.join(SUFFIXES)}")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if MANIFEST in files or parent.endswith(UNFINISHED_SUFFIX):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        wanted = (name for name in files if name.lower().endswith(SUFFIXES) and not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(wanted))


def _meta_input(meta: Path, name: str, values: Any, images: Path | None, allow_outside: bool) -> InputFile:
    try:
        entry = _MetaEntry.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{meta}: {'.'.join(map(str, (name, *first['loc'])))}: {first['msg']}") from None
    # InternVL starts these paths at the working folder; downloaded sets start them at the meta file.
    base = next((base for base in (Path(), meta.parent) if (base / entry.annotation).is_file()), None)
    if base is None:
        raise UserError(f"{meta}: {name}: the annotation file {entry.annotation} does not exist")
    folder = ImageFolder(((images or base) / (entry.root or "")).resolve(), allow_outside)
    return InputFile(base / entry.annotation, folder, entry.repeat_time, entry.max_dynamic_patch)
