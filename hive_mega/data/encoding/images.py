"""From an image file to the pixels that a person sees."""

import io
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pi_heif
from PIL import ExifTags, Image, PngImagePlugin

from hive_mega.data.encoding.faults import LFS_START, MAX_PIXELS, MAX_RECORD_BYTES, BadRecord, Reason
from hive_mega.data.encoding.levels import deep_colour, deep_grey, deep_tiff

pi_heif.register_heif_opener()
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Editors leave megabytes of history there.

# A closed list, since Pillow hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "HEIF", "JPEG2000")
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


def read_image(image: Path | bytes) -> bytes:
    if isinstance(image, bytes):
        refuse_oversized(len(image))
        return image
    try:
        status = image.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadRecord(Reason.MISSING_IMAGE, f"{image} is not a file")
        refuse_oversized(status.st_size)
        return image.read_bytes()
    except OSError as error:
        raise BadRecord(Reason.MISSING_IMAGE, f"{image}: {error.strerror}") from None


def decode_image(data: bytes) -> Image.Image:
    with _opened(data) as image:
        return as_seen(image, deep_colour(image, lambda: Image.open(io.BytesIO(data), formats=FORMATS)))


def as_seen(image: Image.Image, pixels: Image.Image | None = None) -> Image.Image:
    """Upright, in RGB, with transparency on white. `pixels` replace the image's own."""
    image.load()
    turn, seen = TURNS.get(_orientation(image)), _to_rgb(pixels or image)
    return seen if turn is None else seen.transpose(turn)


def checked_size(data: bytes) -> tuple[int, int]:
    """The size that `decode_image` will give, after the least work that proves it will succeed."""
    with _opened(data) as image:
        size = image.size
        # A JPEG decoded at an eighth of its size still reads every byte.
        shrunk = image.format in ("JPEG", "MPO") and image.draft(None, (1, 1))
        _to_rgb(image.crop((0, 0, 1, 1)))
        width, height = size if shrunk else image.size
        return (height, width) if _orientation(image) in SIDEWAYS_ORIENTATIONS else (width, height)


def refuse_oversized(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise BadRecord(Reason.IMAGE_TOO_LARGE, f"{size:,} bytes; the limit is {MAX_RECORD_BYTES:,}")


def _orientation(image: Image.Image) -> int:
    """Of a loaded image. Viewers show one with broken EXIF as it lies."""
    with suppress(Exception):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.UnidentifiedImageError:
        if data.startswith((b"II*\0", b"MM\0*")):
            return deep_tiff(data)
        raise


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"):
            image = _open(data)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise BadRecord(Reason.IMAGE_TOO_LARGE, f"the limit is {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        cause = "a Git LFS pointer" if data.startswith(LFS_START) else f"not a readable {', '.join(FORMATS)}"
        raise BadRecord(Reason.BROKEN_IMAGE, cause) from None
    except Exception as error:  # Pillow's decoders raise nearly any type on damaged files.
        raise BadRecord(Reason.BROKEN_IMAGE, str(error)) from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = deep_grey(image)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")
