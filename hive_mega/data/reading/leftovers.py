"""The rule for the fields that no layout takes: each teaches nothing, is counted, or refuses its row."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hive_mega.data.encoding.faults import BadRecord
from hive_mega.data.reading.fields import Fields, as_switch, unsupported
from hive_mega.data.reading.image_sources import ImageFolder, is_embedded_image, names_image
from hive_mega.data.reading.row_images import FILES, IMAGES
from hive_mega.data.reading.splits import HELD_OUT, split_of
from hive_mega.data.reading.turns import PLAIN_TURNS

IDENTIFIER = re.compile(r"(.*_)?(id|idx|uid|uuid|index)|key|__\w+__")
BOOKKEEPING = re.compile(
    r"(data_)?source|dataset|split|licen[cs]e|url|status|error_message|exif|md5|sha256"
    r"|(original_|image_)?(width|height)(_list)?|image_wh"
)
MEDIA_REFERENCE = re.compile(r"(image|img|video|audio)_?(id|key)s?")
UNSUPPORTED = re.compile(
    r"(video|audio)s?(_(path|url|file|name)s?)?|frames|mp4|mkv|avi|webm|mov|wav|mp3|flac|ogg"
    r"|tools?|(tool|function)_calls?|functions|objects|(\w+_)?(chosen|rejected)(_\w+)?|preference"
    r"|(\w+_)?loss(_\w+)?|((sample|example|token)_)?weights?|((labels?|train|assistant|completion)_)?masks?"
    r"|ignore|train(ing)?_(detail|on)\w*|(\w+_)?history"
)
MEDIA_SUFFIXES = (".mp4", ".mkv", ".avi", ".webm", ".mov", ".wav", ".mp3", ".flac", ".ogg", ".m4a")
VERDICTS = ("label", "labels", "kto_tag", "weight", "sample_weight", "loss", "loss_scale", "train")
DISAPPROVALS = ("-1", "rejected", "undesirable", "bad", "dislike")


def check_verdicts(fields: Fields, is_dialogue: bool) -> None:
    """On the whole row. Beside a caption or a text, a `label` that is a number is a class."""
    for name in (name for name in fields if name in VERDICTS):
        value = fields.peek(name)
        if name.startswith("label") and not is_dialogue and str(value).lower() != "false":
            continue
        verdicts = value if isinstance(value, list) and isinstance(value[0], bool) else [value]
        if any(as_switch(each) is False or str(each).lower() in DISAPPROVALS for each in verdicts):
            raise unsupported(name, "it marks the row as one not to learn")
        if all(map(as_switch, verdicts)):
            fields.take(name)
    if isinstance(split := fields.peek("split"), str) and split_of(split) in HELD_OUT:
        raise unsupported("split", f"the row is of the split {split}")


def unused_fields(fields: Fields, images: Sequence[Path | bytes], folder: ImageFolder) -> Iterator[str]:
    """Raises if the row would teach something else without one of them. `images` are those in use."""
    for name in fields:
        value = fields.peek(name)
        if MEDIA_REFERENCE.fullmatch(name) and not images:
            raise unsupported(name, f"the row has no image; if this is its file, add --columns image={name}")
        if IDENTIFIER.fullmatch(name) or value in ("[]", "{}"):
            continue
        # Beside an image's bytes, its name is only where it came from.
        is_origin = name in (*IMAGES, *FILES) and any(isinstance(image, bytes) for image in images)
        for item in _items(value):
            if _is_another_image(item, images, folder) and (is_embedded_image(item) or not is_origin):
                raise unsupported(name, f"it holds an image; to use it, add --columns image={name}")
            if isinstance(item, dict) or _names_media(item):
                raise unsupported(name, "it holds turns, a video or a sound")
        if UNSUPPORTED.fullmatch(name):
            raise unsupported(name, "it would change what is learned")
        if not BOOKKEEPING.fullmatch(name):
            yield name


def _items(value: Any, depth: int = 4) -> Iterator[Any]:
    """The texts, bytes and turns in it. A list's first items stand for the rest."""
    is_turn = isinstance(value, dict) and any(keys <= value.keys() for keys in PLAIN_TURNS)
    if is_turn or isinstance(value, str | bytes):
        yield value
    elif depth and isinstance(value, list | dict):
        for inner in value[:8] if isinstance(value, list) else value.values():
            yield from _items(inner, depth - 1)


def _is_another_image(value: Any, images: Sequence[Path | bytes], folder: ImageFolder) -> bool:
    """Where the row has an image, a name counts only if there is such a file."""
    if is_embedded_image(value):
        return value not in images
    if not names_image(value):
        return False
    with suppress(BadRecord, OSError):
        found = folder.locate(value) if images else None
        return found not in images and (not isinstance(found, Path) or found.is_file())
    return False


def _names_media(value: Any) -> bool:
    return isinstance(value, str) and value[-5:].lower().endswith(MEDIA_SUFFIXES) and " " not in value[-30:]
