"""InternVL's meta files, which list other inputs."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from hive_mega.config import MAX_TILES
from hive_mega.data.encoding.faults import BadRecord
from hive_mega.data.reading.containers import check_start, kind_of_content
from hive_mega.data.reading.image_sources import ImageFolder
from hive_mega.data.reading.input_file import InputFile, Inputs, parsed
from hive_mega.errors import UserError


class _MetaEntry(BaseModel):
    model_config = ConfigDict(extra="allow")

    annotation: str
    root: str | None = None
    repeat_time: float = Field(1.0, ge=0, le=1000)
    max_dynamic_patch: PositiveInt | None = Field(None, le=MAX_TILES)
    length: Any = None


def follow_meta_files(inputs: Inputs) -> None:
    listed: list[InputFile] = []
    metas = {}
    for place, file in enumerate(inputs.files):
        if entries := _meta_entries(file):
            listed += (_meta_input(file, *item) for item in entries.items())
            unused = sorted({key for entry in entries.values() for key in entry} - {*_MetaEntry.model_fields})
            note = f"; unused: {', '.join(unused)}" if unused else ""
            metas[place] = f"a meta file, whose inputs are read{note}"
    inputs.pass_over(metas)
    # A folder may hold a meta file together with the files that it lists.
    known = {file.path.resolve() for file in listed}
    inputs.files = [*listed, *(file for file in inputs.files if file.path.resolve() not in known)]


def _meta_entries(file: InputFile) -> dict[str, Any] | None:
    if file.kind != "json":
        return None
    try:
        first = parsed(next(file.rows(), (0, None))[1])
    except BadRecord:
        return None
    entries = first.values() if isinstance(first, dict) else ()
    is_meta = entries and all(isinstance(each, dict) and "annotation" in each for each in entries)
    return first if is_meta else None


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
    return InputFile(path, kind, images, meta.columns, entry.repeat_time, entry.max_dynamic_patch, name)
