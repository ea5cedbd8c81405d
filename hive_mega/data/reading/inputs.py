"""From what the user names (files, folders, globs, hub names, InternVL meta files) to the files to read."""

import glob
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from hive_mega.config import MAX_TILES
from hive_mega.console import BarIfSlow
from hive_mega.data.faults import BadRecord
from hive_mega.data.reading.bundles import Bundle
from hive_mega.data.reading.containers import KINDS, Kind, check_start, kind_of, kind_of_content, read_rows
from hive_mega.data.reading.fields import Columns, Fields
from hive_mega.data.reading.folders import Found, PassedOver, sift_matches, survey
from hive_mega.data.reading.image_sources import ImageFolder
from hive_mega.data.reading.json_rows import JsonText, Rows
from hive_mega.data.reading.rows import parse_row
from hive_mega.data.reading.splits import split_of
from hive_mega.data.records import Document, Record
from hive_mega.errors import UserError
from hive_mega.paths import expanded

HUB_NAME = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")
ANYWHERE = Path("/")


class Source(NamedTuple):
    """An input with an image folder of its own."""

    name: str | Path
    images: Path | None


@dataclass(frozen=True)
class InputFile:
    path: Path
    kind: Kind
    images: ImageFolder
    columns: Columns
    repeat: float = 1.0
    max_tiles: int | None = None
    entry: str | None = None  # Its name in a meta file, which may list one file twice.

    def rows(self) -> Rows:
        return read_rows(self.path, self.kind)

    def record(self, row: Any) -> Record | Document:
        if isinstance(row, Document):
            return row
        return parse_row(_parsed(row), self.images, self.columns)

    def records(self) -> Iterator[tuple[str, Record | Document | BadRecord]]:
        """Each row's place, with its record or the reason why it has none. Images are not decoded."""
        for number, row in self.rows():
            try:
                yield f"{self.path}:{number}", self.record(row)
            except BadRecord as fault:
                yield f"{self.path}:{number}", fault

    def copies(self, position: int) -> int:
        """How often the row at this position is used; a fraction picks evenly spaced rows."""
        return math.floor((position + 1) * self.repeat) - math.floor(position * self.repeat)


@dataclass
class Inputs:
    files: list[InputFile] = field(default_factory=list)
    passed_over: list[PassedOver] = field(default_factory=list)

    def pass_over(self, reasons: Mapping[int, str]) -> None:
        """By place in `files`."""
        self.passed_over += (PassedOver(str(self.files[place].path), why) for place, why in reasons.items())
        self.files = [file for place, file in enumerate(self.files) if place not in reasons]


class _MetaEntry(BaseModel):
    model_config = ConfigDict(extra="allow")

    annotation: str
    root: str | None = None
    repeat_time: float = Field(1.0, ge=0, le=1000)
    max_dynamic_patch: PositiveInt | None = Field(None, le=MAX_TILES)
    length: Any = None


def find_inputs(
    sources: Sequence[str | Path | Source],
    images: Path | None = None,
    allow_outside: bool = False,
    exclude: Sequence[str] = (),
    columns: Sequence[str] = (),
    for_testing: bool = False,
) -> Inputs:
    """Of a folder with several splits, training reads `train`, and testing `test` or `validation`."""
    inputs, mapping = Inputs(), Columns.parse(columns)
    for source in sources:
        name, own_images = source if isinstance(source, Source) else (source, images)
        paths, bound = _expand(expanded(name))
        bound = ANYWHERE if allow_outside else bound
        given = own_images and ImageFolder.at(own_images, ANYWHERE if allow_outside else None)
        for path, kind in _files_in(paths, name, for_testing, inputs):
            is_held_out = for_testing or split_of(path.name) in ("test", "validation")
            own_columns = mapping.ignoring("split") if is_held_out else mapping
            beside = ImageFolder.at(path if kind == "folder" else path.parent, bound)
            inputs.files.append(
                InputFile(path, kind, beside if kind == "folder" else given or beside, own_columns)
            )
    # Before any is opened, since one may be excluded for being broken; and again for those that are listed.
    unmatched = _exclude(inputs, exclude)
    _follow_meta_files(inputs)
    for pattern in sorted(unmatched & _exclude(inputs, exclude)):
        raise UserError(f"--exclude {pattern} matches no input; it is matched against the whole path")
    if not inputs.files:
        raise UserError("--exclude leaves no input")
    _pass_over_repeats(inputs)
    _check_columns_exist(inputs.files, mapping)
    return inputs


def _parsed(row: Any) -> Any:
    if isinstance(row, BadRecord):
        raise row
    return row.parse() if isinstance(row, JsonText | Bundle) else row


def _expand(name: str) -> tuple[list[Path], Path | None]:
    """The files and folders, and for the hub's cache the folder that its links stay within."""
    # A name that exists is never a pattern: real subsets have brackets in their names.
    matches = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
    if matches:
        return [*map(Path, matches)], None
    hub = HUB_NAME.fullmatch(name)
    if not hub or kind_of(Path(hub[1])) or Path(hub[1]).parent.exists():
        raise UserError(f"the input {name} does not exist")
    from huggingface_hub import snapshot_download

    repository, part = hub[1], (hub[2] or "").strip("/")
    wanted = [part, f"{part}/*"] if part else None
    try:
        folder = snapshot_download(
            repository, repo_type="dataset", allow_patterns=wanted, tqdm_class=BarIfSlow
        )
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"the input {name} does not exist here, and the hub did not serve it: {reason}"
        ) from None
    if not (paths := sorted(Path(folder).glob(part)) if part else [Path(folder)]):
        raise UserError(f"the data set {repository} has no {part}")
    return paths, Path(folder).parents[1]


def _files_in(paths: list[Path], name: str | Path, for_testing: bool, inputs: Inputs) -> list[Found]:
    found: list[Found] = []
    for path in (path for path in paths if path.is_dir()):
        found += survey(path, for_testing, inputs.passed_over)
    files = [path for path in paths if not path.is_dir()]
    if len(paths) > 1 and files:  # A pattern's matches are sifted as a folder's are.
        found += sift_matches(files, for_testing, inputs.passed_over)
    else:
        found += (Found(path, kind_of_content(path)) for path in files)
    if not found:
        for file, reason in (each for each in inputs.passed_over if "name it" in each.reason):
            raise UserError(f"{name} holds nothing to read; {file} is {reason}")
        raise UserError(
            f"{name} holds no rows: no file ending in {', '.join(KINDS)}, and no captioned images"
        )
    return found


def _exclude(inputs: Inputs, patterns: Sequence[str]) -> set[str]:
    """Returns those that match nothing."""
    names = [*(str(file.path) for file in inputs.files), *(each.file for each in inputs.passed_over)]
    inputs.pass_over(
        {
            place: f"--exclude {pattern}"
            for place, file in enumerate(inputs.files)
            for pattern in patterns
            if fnmatch(str(file.path), pattern)
        }
    )
    return {pattern for pattern in patterns if not any(fnmatch(name, pattern) for name in names)}


def _follow_meta_files(inputs: Inputs) -> None:
    listed: list[InputFile] = []
    metas = {}
    for place, file in enumerate(inputs.files):
        if entries := _meta_entries(file):
            listed += (_meta_input(file, *item) for item in entries.items())
            unused = sorted({key for entry in entries.values() for key in entry} - {*_MetaEntry.model_fields})
            metas[place] = "a meta file, whose inputs are read" + (
                f"; unused: {', '.join(unused)}" * bool(unused)
            )
    inputs.pass_over(metas)
    # A folder may hold a meta file together with the files that it lists.
    known = {file.path.resolve() for file in listed}
    inputs.files = [*listed, *(file for file in inputs.files if file.path.resolve() not in known)]


def _meta_entries(file: InputFile) -> dict[str, Any] | None:
    if file.kind != "folder":
        check_start(file.path)
    if file.kind != "json":
        return None
    try:
        first = _parsed(next(file.rows(), (0, None))[1])
    except BadRecord:
        return None
    entries = first.values() if isinstance(first, dict) else ()
    return (
        first
        if entries and all(isinstance(each, dict) and "annotation" in each for each in entries)
        else None
    )


def _meta_input(meta: InputFile, name: str, values: Any) -> InputFile:
    try:
        entry = _MetaEntry.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{meta.path}: {'.'.join(map(str, (name, *first['loc'])))}: {first['msg']}") from None
    # InternVL starts these paths at the working folder; downloaded sets start them at the meta file.
    base = next((base for base in (Path(), meta.path.parent) if (base / entry.annotation).is_file()), None)
    if base is None:
        raise UserError(f"{meta.path}: {name}: the annotation file {entry.annotation} does not exist")
    check_start(path := base / entry.annotation)
    start = base if meta.images.root == meta.path.parent.resolve() else meta.images.root
    root = (start / (entry.root or "")).resolve()
    bound = root if meta.images.bound == meta.images.root else meta.images.bound
    images = ImageFolder(root, bound, is_zip=root.is_file())
    kind = kind_of_content(path)
    return replace(
        meta,
        path=path,
        kind=kind,
        images=images,
        repeat=entry.repeat_time,
        max_tiles=entry.max_dynamic_patch,
        entry=name,
    )


def _pass_over_repeats(inputs: Inputs) -> None:
    """One file under two names, and one file's rows in a second format."""
    firsts: dict[object, InputFile] = {}
    repeats = {}
    for place, file in sorted(enumerate(inputs.files), key=lambda item: item[1].path.is_symlink()):
        status = file.path.stat()
        if (first := firsts.setdefault((status.st_dev, status.st_ino, file.entry), file)) is not file:
            repeats[place] = f"the same file as {first.path}"
    inputs.pass_over(repeats)

    tables = [(place, file) for place, file in enumerate(inputs.files) if file.kind not in ("tar", "folder")]
    if len({_ending(file.path) for _, file in tables}) < 2:
        return
    alike: dict[object, list[tuple[int, InputFile]]] = defaultdict(list)
    firsts, repeats = {}, {}
    for place, file in tables:
        alike[file.path.parent, file.path.name.removesuffix(_ending(file.path))].append((place, file))
        alike[next(_digests(file), None)].append((place, file))
    suspects = {
        place: file
        for group in alike.values()
        if len({_ending(file.path) for _, file in group}) > 1
        for place, file in group
    }
    for place, file in sorted(suspects.items()):
        first = firsts.setdefault((sum(_digests(file)), file.entry), file)
        if _ending(first.path) != _ending(file.path):
            repeats[place] = f"the same rows as {first.path}"
    inputs.pass_over(repeats)


def _ending(path: Path) -> str:
    return path.suffix if path.suffix.lower() in KINDS else "".join(path.suffixes[-2:])


def _digests(file: InputFile) -> Iterator[int]:
    """Of what each row teaches, whatever its spelling."""
    for _, record in file.records():
        if isinstance(record, Record):
            images = [
                xxhash.xxh3_64_intdigest(each) if isinstance(each, bytes) else each for each in record.images
            ]
            yield xxhash.xxh3_128_intdigest(ascii((record.messages, images, record.muted)).encode())
        else:
            yield xxhash.xxh3_128_intdigest(
                ascii(record.text if isinstance(record, Document) else record.reason).encode()
            )


def _check_columns_exist(files: Sequence[InputFile], columns: Columns) -> None:
    """Reads on until it has met them all, which is mostly at the first row."""
    wanted, seen = {name for role, name in columns.pairs if role != "ignore"}, dict[str, None]()
    for _, row in (row for file in files if wanted for row in file.rows()):
        if wanted <= seen.keys():
            return
        try:
            seen |= dict.fromkeys(Fields(parsed).names if isinstance(parsed := _parsed(row), Mapping) else ())
        except BadRecord:
            continue
    if missing := sorted(wanted - seen.keys()):
        raise UserError(
            f"--columns names {missing[0]}, which no row has; the fields are {', '.join(seen)[:400]}"
        )
