"""Images of more than 8 bits. Their files rarely say which range they use, so their brightest level does."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from hive_mega.data.encoding.faults import MAX_PIXELS

BIT_DEPTHS = (8, 10, 12, 14, 16)
FLOAT_WHITES = ((0, 1), (16, 255))  # Each with the least that the brightest level must reach.
OVERSHOOT = 1.25  # Past white, as resampling leaves it.
NO_DATA = -9999  # Or less, by the custom of maps.
# For each raw mode of 16-bit colour, one that reads the low bytes, and the channels where they then are.
LOW_BYTES = {
    **{
        f"{mode};16{order}": (f"{mode};16{other}", [0, 1, 2])
        for mode in ("RGB", "RGBA")
        for order, other in ("BL", "LB", "NB")
    },
    "LA;16B": ("RGBA", [1, 1, 1]),
}


def as_eight_bits(levels: np.ndarray) -> np.ndarray:
    """From the least usual range that holds them, or else from their own darkest to their brightest."""
    is_float = levels.dtype.kind == "f"
    known = levels[np.isfinite(levels) & (levels > NO_DATA)] if is_float else levels
    darkest, brightest = (float(known.min()), float(known.max())) if known.size else (0, 1)
    if is_float:
        is_positive = darkest >= (1 - OVERSHOOT) * brightest
        whites = [
            white for least, white in FLOAT_WHITES if is_positive and least <= brightest <= OVERSHOOT * white
        ]
    elif darkest >= 0 and brightest < 2**16 and not (levels % 257).any():  # 8 bits, stretched to 16.
        whites = [2**16 - 1]
    else:
        whites = [2**bits - 1 for bits in BIT_DEPTHS if darkest >= 0 and brightest < 2**bits]
    black, white = (0, whites[0]) if whites else (darkest, max(brightest, darkest + 1e-6))
    scaled = np.nan_to_num((levels.astype(np.float32) - black) * np.float32(255 / (white - black)))
    return scaled.clip(0, 255).round().astype(np.uint8)


def deep_grey(image: Image.Image) -> Image.Image:
    """Pillow would clip its levels to white instead of scaling them."""
    levels, tags = np.asarray(image), getattr(image, "tag_v2", None)
    if tags is not None and image.mode == "I" and tags.get(SAMPLEFORMAT, (1,))[0] == 1:
        levels = levels.view(np.uint32)
    is_pgm = image.format == "PPM" and image.mode != "F"  # It does say its range, which Pillow makes 16 bits.
    grey = (levels >> 8).astype(np.uint8) if is_pgm else as_eight_bits(levels)
    if tags is not None and tags.get(PHOTOMETRIC_INTERPRETATION) == 0:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def deep_colour(image: Image.Image, reopen: Callable[[], ImageFile.ImageFile]) -> Image.Image | None:
    """Of 16-bit colour Pillow keeps only the high bytes, which leaves 12-bit pictures nearly black."""
    tiles = getattr(image, "tile", [])
    if not tiles or str(_raw_mode(tiles[0].args)) not in LOW_BYTES or "transparency" in image.info:
        return None
    (mode, channels), other = LOW_BYTES[_raw_mode(tiles[0].args)], reopen()
    other.tile = [
        tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode) for tile in tiles
    ]
    pixels = np.array(image)
    pixels[..., :3] = as_eight_bits(pixels[..., :3].astype(np.uint16) << 8 | np.asarray(other)[..., channels])
    return Image.fromarray(pixels)


def deep_tiff(data: bytes) -> Image.Image:
    """For those that Pillow does not open: doubles, and colour of 32 bits or floats."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        if page.imagewidth * page.imagelength > MAX_PIXELS or page.samplesperpixel > 4 or page.imagedepth > 1:
            raise Image.DecompressionBombError
        levels = page.asarray()
    levels = np.moveaxis(levels, 0, -1) if page.axes == "SYX" else levels
    return Image.fromarray(as_eight_bits(levels))


def _raw_mode(arguments: Any) -> Any:
    return arguments[0] if isinstance(arguments, tuple) and arguments else arguments
