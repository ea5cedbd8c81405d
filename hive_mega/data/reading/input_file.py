"""A file to read, and all of a command's."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hive_mega.data.encoding.faults import BadRecord
from hive_mega.data.encoding.records import Document, Record
from hive_mega.data.reading.bundles import Bundle
from hive_mega.data.reading.containers import Kind, read_rows
from hive_mega.data.reading.fields import Columns
from hive_mega.data.reading.folders import PassedOver
from hive_mega.data.reading.image_sources import ImageFolder
from hive_mega.data.reading.json_rows import JsonText, Rows
from hive_mega.data.reading.rows import parse_row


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
        return parse_row(parsed(row), self.images, self.columns)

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


def parsed(row: Any) -> Any:
    if isinstance(row, BadRecord):
        raise row
    return row.parse() if isinstance(row, JsonText | Bundle) else row
