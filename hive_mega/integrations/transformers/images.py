"""Images in the forms that transformers' users give them, and which row each belongs to."""

import base64
import binascii
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from more_itertools import split_into
from PIL import Image
from transformers.image_transforms import to_pil_image

from hive_mega.data.encoding.faults import MAX_RECORD_BYTES
from hive_mega.errors import UserError

TIMEOUT = 60  # Seconds.


def as_source(image: Any) -> str | Path | bytes | Image.Image:
    """A file stays undecoded: transformers' loader drops the transparency that training puts on white."""
    if isinstance(image, str) and image.startswith(("http://", "https://", "data:")):
        try:
            with urlopen(image, timeout=TIMEOUT) as response:
                return response.read(MAX_RECORD_BYTES + 1)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read the image {image[:200]}: {error}") from None
    if isinstance(image, str | Path | bytes | Image.Image):
        return image
    try:
        return to_pil_image(image)
    except (ValueError, TypeError) as error:
        raise UserError(f"a {type(image).__name__} stands in place of an image: {error}") from None


def image_of(part: Mapping[str, Any]) -> Any:
    """None if the part only marks an image's place."""
    if part.get("base64"):
        try:
            return base64.b64decode(part["base64"].rpartition(",")[2])
        except binascii.Error as error:
            raise UserError(f"an image's base64 is broken: {error}") from None
    image = next(
        (part[key] for key in ("image", "path", "url", "image_url") if part.get(key) is not None), None
    )
    return image.get("url") if isinstance(image, Mapping) else image


def by_row(images: Any, marked: Sequence[int]) -> list[list[Any]]:
    """`marked` counts each row's placeholders. A flat list follows those, or else has one image a row."""
    images = _as_list(images)
    if len(marked) == 1 and not any(isinstance(each, list | tuple) for each in images):
        return [[each for each in images if each is not None]]
    if not images:
        return [[] for _ in marked]
    if len(images) == sum(marked) and not any(
        each is None or isinstance(each, list | tuple) for each in images
    ):
        return [*split_into(images, marked)]
    if len(images) != len(marked):
        raise UserError(
            f"{len(images)} images do not fit {len(marked)} texts; give a list of images for each"
        )
    return [*map(_as_list, images)]


def _as_list(images: Any) -> list[Any]:
    return [*images] if isinstance(images, list | tuple) else [] if images is None else [images]
