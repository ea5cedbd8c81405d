"""Images of more than 8 bits. Their files rarely say which range they use, so their brightest level does."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile

BIT_DEPTHS = (8, 10, 12, 14, 16)
FLOAT_WHITES = ((0, 1), (16, 255))  # Each with the least that the brightest level must reach.
OVERSHOOT = 1.25  # Past white, as resampling leaves it.
SIXTEEN_BIT_RGB = re.compile(r"RGB;16([BLN])")


def as_eight_bits(levels: np.ndarray) -> np.ndarray:
    """From the least usual range that holds them, or else from their own darkest to their brightest."""
    is_float = levels.dtype.kind == "f"
    known = levels[np.isfinite(levels)] if is_float else levels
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


def deep_colour(image: Image.Image, reopen: Callable[[], ImageFile.ImageFile]) -> Image.Image | None:
    """Of 16-bit colour Pillow keeps only the high bytes, which leaves 12-bit pictures nearly black."""
    tiles = getattr(image, "tile", [])
    if not tiles or "transparency" in image.info:
        return None
    if not (match := SIXTEEN_BIT_RGB.fullmatch(str(_raw_mode(tiles[0].args)))):
        return None
    swapped, low_bytes = "RGB;16L" if match[1] == "B" else "RGB;16B", reopen()
    low_bytes.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in tiles
    ]
    return Image.fromarray(as_eight_bits(np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)))


def _raw_mode(arguments: Any) -> Any:
    return arguments[0] if isinstance(arguments, tuple) and arguments else arguments
