"""From what a row says of an image to its file or its bytes."""

import base64
import os
import re
import zipfile
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from hive_mega.data.encoding.faults import BadRecord, Reason
from hive_mega.data.encoding.images import refuse_oversized
from hive_mega.data.encoding.records import as_text
from hive_mega.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".ppm", ".pgm", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".jp2"),
)
IMAGE_START = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|BM....\0\0|II\*\0|MM\0\*|....ftyp[ahm][vei]", re.S
)
BASE64_START = re.compile(r"[A-Za-z0-9+/]{32}")


@dataclass(frozen=True)
class ImageFolder:
    """Where a file's image paths start: a folder or a zip file. No path may lead out of `bound`."""

    root: Path
    bound: Path
    is_zip: bool = False

    @classmethod
    def at(cls, root: Path, bound: Path | None = None) -> Self:
        if not (root.is_dir() or zipfile.is_zipfile(root)):
            raise UserError(
                f"{root} is neither a folder nor a zip file; unpack it"
                if root.exists()
                else f"the image folder {root} does not exist"
            )
        return cls(root.resolve(), (bound or root).resolve(), root.is_file())

    def locate(self, image: Any) -> Path | bytes:
        if isinstance(image, dict):
            image = image.get("bytes") or image.get("path") or image.get("url")
        if isinstance(image, bytes):
            return image
        if not isinstance(image, str) or "\0" in image:
            raise BadRecord(Reason.MALFORMED, "an image is neither a path nor bytes")
        if is_embedded_image(image):
            return _decode_base64(image)
        image = as_text(image).removeprefix("file://").replace("\\", "/")
        if re.match(r"\w+://", image):
            raise BadRecord(Reason.IMAGE_URL, image)
        if self.is_zip:
            return self._unzip(os.path.normpath(image))
        path = os.path.realpath(os.path.join(self.root, image))  # noqa: PTH118 (pathlib is slow here)
        if not f"{path}/".startswith(f"{self.bound}/".replace("//", "/")):
            raise BadRecord(Reason.IMAGE_OUTSIDE, image)
        return Path(path)

    def _unzip(self, name: str) -> bytes:
        """A zip file stands for a folder of its name, whether or not its members repeat that name."""
        archive, folder = _open_zip(self.root, os.getpid()), f"{self.root.stem}/"
        spellings = (name, folder + name, name.removeprefix(folder))
        member = next(filter(None, map(archive.NameToInfo.get, spellings)), None)
        if not member:
            raise BadRecord(Reason.MISSING_IMAGE, f"{self.root} has no {name}")
        refuse_oversized(member.file_size)
        try:
            return archive.read(member)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, OSError, EOFError) as error:
            raise BadRecord(Reason.BROKEN_IMAGE, f"{name} in {self.root}: {error}") from None


def is_embedded_image(value: Any) -> bool:
    """Its bytes, a data URI, or bare base64."""
    if isinstance(value, str):
        if value.startswith("data:") and ";base64," in value[:80]:
            return True
        start = BASE64_START.match(value)
        return bool(start and IMAGE_START.match(base64.b64decode(start[0])))
    return isinstance(value, bytes) and bool(IMAGE_START.match(value))


def names_image(value: Any) -> bool:
    if not isinstance(value, str) or len(value) > 2000 or "\n" in value:
        return False
    return (value.partition("?")[0] if "://" in value else value).rstrip().lower().endswith(IMAGE_SUFFIXES)


@lru_cache(maxsize=4)
def _open_zip(path: Path, _process: int) -> zipfile.ZipFile:
    """One for each process, since a forked one would share its place in the file."""
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2])
    except ValueError:
        raise BadRecord(Reason.BROKEN_IMAGE, "its base64 is not valid") from None
