"""The rule for a row's fields: each is used, known to teach nothing, counted, or refuses the row."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

from more_itertools import always_iterable

from hive_mega.data.faults import BadRecord
from hive_mega.data.reading.image_sources import is_embedded_image, names_image
from hive_mega.errors import UserError

ROLES = ("question", "answer", "image", "system", "text", "ignore")
COLUMNS_HINT = "--columns question=FIELD answer=FIELD image=FIELD system=FIELD"

BOOKKEEPING = re.compile(
    r"(.*_)?(id|idx|uid|uuid|index|key)|__\w+__|(data_)?source|dataset|split|licen[cs]e|url"
    r"|(original_|image_)?(width|height)(_list)?|image_wh|status|error_message|exif|md5|sha256"
)
IDENTIFIER = re.compile(r"(.*_)?(id|idx|uid|uuid|key)|__\w+__")
UNSUPPORTED = re.compile(
    r"(video|audio)s?(_(path|url|file|name)s?)?|frames|mp4|mkv|avi|webm|mov|wav|mp3|flac|ogg"
    r"|tools?|(tool|function)_calls?|tool_call_id|functions|objects|(\w+_)?(chosen|rejected)(_\w+)?|preference"
    r"|(\w+_)?loss(_\w+)?|((sample|example|token)_)?weights?|(labels?|train|assistant|completion)_masks?"
    r"|train(ing)?_(detail|on)\w*|(\w+_)?history"
)
MEDIA_SUFFIXES = (".mp4", ".mkv", ".avi", ".webm", ".mov", ".wav", ".mp3", ".flac", ".ogg", ".m4a")


@dataclass(frozen=True)
class Columns:
    """`--columns`: the user's own names for a row's fields. Several for one role are joined."""

    pairs: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        pairs = []
        for pair in (pair for word in words for pair in re.split(r",(?=\s*\w+=)", word)):
            role, _, name = (part.strip() for part in pair.partition("="))
            if role not in ROLES or not name:
                raise UserError(f"--columns {pair} must be ROLE=FIELD, with a role of {', '.join(ROLES)}")
            pairs.append((role, name.lower()))
        return cls(tuple(pairs))

    def of(self, role: str) -> list[str]:
        return [name for each, name in self.pairs if each == role]


class Fields:
    """Those of a row or a turn that have not been taken yet. Names count in any case."""

    def __init__(self, mapping: Mapping[Any, Any], ignored: Sequence[str] = ()) -> None:
        self.names = [str(name).strip().lower() for name in mapping]
        self._left: dict[str, Any] = {}
        for name, value in zip(self.names, mapping.values(), strict=True):
            if name not in ignored and not is_absent(value):
                self._left[f"{name} (again)" if name in self._left else name] = value

    def __iter__(self) -> Iterator[str]:
        return iter([*self._left])

    def peek(self, *names: str) -> Any:
        return next((self._left[name] for name in names if name in self._left), None)

    def take(self, *names: str) -> Any:
        """The first that has a value, or None."""
        return next((self._left.pop(name) for name in names if name in self._left), None)

    def take_all(self, names: Sequence[str]) -> list[Any]:
        return [self._left.pop(name) for name in names if name in self._left]

    def unused(self, images: Sequence[Path | bytes]) -> list[str]:
        """Raises if the row would teach something else without one of them. `images` are those in use."""
        unused = []
        for name, value in self._left.items():
            if IDENTIFIER.fullmatch(name) or (isinstance(value, str) and value.strip() in ("[]", "{}")):
                continue
            if any(_is_another_image(item, images) for item in always_iterable(value, (str, bytes, Mapping))):
                raise unsupported(name, f"it holds an image; to use it, add --columns image={name}")
            if UNSUPPORTED.fullmatch(name) or _holds_media_or_turns(value):
                raise unsupported(name, "it would change what is learned")
            if not BOOKKEEPING.fullmatch(name):
                unused.append(name)
        return unused


def unsupported(name: str, why: str) -> BadRecord:
    return BadRecord(f"unsupported field '{name[:40]}'", f"{why}; --columns ignore={name} drops the field")


def is_absent(value: Any) -> bool:
    """Tables give every row every column, so an empty value counts as absent, and so does NaN."""
    if isinstance(value, dict):
        return all(map(is_absent, value.values()))
    return value is None or value in ("", [], b"") or value != value


def as_switch(value: Any) -> bool | None:
    """None unless it plainly says yes or no."""
    text = str(value).strip().lower()
    return True if text in ("true", "1", "1.0") else False if text in ("false", "0", "0.0") else None


def _is_another_image(value: Any, images: Sequence[Path | bytes]) -> bool:
    """Beside an image's bytes, its name or its address is only where it came from."""
    if isinstance(value, Mapping):
        return _is_another_image(value.get("bytes") or value.get("path") or value.get("url"), images)
    if is_embedded_image(value):
        return value not in images
    if not names_image(value):
        return False
    name = PurePosixPath(value.replace("\\", "/")).name
    return not any(isinstance(image, bytes) or "://" in value or image.name == name for image in images)


def _holds_media_or_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, Mapping):
        is_turn = {"role", "content"} <= first.keys() or {"from", "value"} <= first.keys()
        return is_turn or _holds_media_or_turns(first.get("path"))
    return isinstance(first, str) and first[-5:].lower().endswith(MEDIA_SUFFIXES) and "\n" not in first
