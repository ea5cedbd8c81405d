import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from hive_mega.data.encoding.faults import BadRecord, Reason
from hive_mega.data.encoding.images import checked_size, decode_image
from hive_mega.data.encoding.tiling import Grid, choose_grid, cut_tiles
from tests.data.examples import encoded, noise


def test_grids_are_internvls():
    cases = json.loads((Path(__file__).parents[2] / "reference" / "tiling.json").read_bytes())["cases"]
    assert len(cases) == 2000
    for case in cases:
        grid = choose_grid(case["width"], case["height"], case["max_num"], 448)
        assert (*grid, grid.tiles) == (case["cols"], case["rows"], case["tiles"]), case


def test_grids_agree_with_transformers_at_other_tile_sizes():
    from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

    random = np.random.default_rng(0)
    for width, height, budget, size in random.integers((1, 1, 1, 16), (900, 900, 13, 300), (500, 4)).tolist():
        expected = get_optimal_tiled_canvas((height, width), (size, size), 1, budget)
        assert choose_grid(width, height, budget, size) == expected


@pytest.mark.parametrize("size", [(50, 31), (301, 203)])
def test_tiles_are_pillows_crops_by_rows_then_the_thumbnail(size):
    image = noise(0, 12, 8).point(lambda level: 64 + level // 2).resize(size)
    whole = image.resize((96, 64), Image.Resampling.BICUBIC)
    expected = [whole.crop((x, y, x + 32, y + 32)) for y in (0, 32) for x in (0, 32, 64)]
    expected.append(image.resize((32, 32), Image.Resampling.BICUBIC))
    tiles = np.stack(cut_tiles(image, Grid(3, 2), 32))
    assert tiles.dtype == np.uint8
    np.testing.assert_allclose(tiles.transpose(0, 2, 3, 1).astype(int), np.stack(expected), atol=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_rotation_is_applied(kind):
    upright = Image.new("RGB", (32, 64), "blue")
    upright.paste("red", (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(upright.rotate(90, expand=True), kind, exif=exif)
    image = decode_image(data)
    assert checked_size(data) == image.size == (32, 64)
    np.testing.assert_allclose([image.getpixel((9, y)) for y in (9, 55)], [(255, 0, 0), (0, 0, 255)], atol=8)


def palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 200, 10, 10])
    return image


@pytest.mark.parametrize(
    ("data", "seen"),
    [
        (encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGBA", (8, 8), (255, 0, 0, 128))), (255, 127, 127)),
        (encoded(Image.new("LA", (8, 8), (0, 0))), (255, 255, 255)),
        (encoded(palette()), (200, 10, 10)),
        (encoded(palette(), transparency=1), (255, 255, 255)),
        (encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encoded(Image.new("I;16", (8, 8), 100 * 257)), (100, 100, 100)),
        (encoded(Image.new("I;16", (8, 8), 7), transparency=7), (255, 255, 255)),
        (b"P5 8 8 4095\n" + (1000).to_bytes(2) * 64, (62, 62, 62)),
        (encoded(Image.new("1", (8, 8), 1)), (255, 255, 255)),
    ],
    ids=[
        "clear",
        "half clear",
        "LA",
        "palette",
        "clear palette",
        "CMYK",
        "16-bit",
        "clear 16-bit",
        "PGM",
        "1-bit",
    ],
)
def test_pixels_are_what_a_person_sees(data, seen):
    assert checked_size(data) == (8, 8)
    np.testing.assert_allclose(decode_image(data).getpixel((3, 3)), seen, atol=2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {}), ("GIF", {})],
)
def test_the_quick_check_catches_truncation(kind, options):
    data = encoded(noise(0, 200, 150), kind, **options)
    for share in (0, 0.01, 0.5, 0.98):
        with pytest.raises(BadRecord, match=Reason.BROKEN_IMAGE):
            checked_size(data[: int(share * len(data))])


def test_a_huge_image_is_refused_by_its_header():
    with pytest.raises(BadRecord, match=Reason.IMAGE_TOO_LARGE):
        checked_size(b"P5 10000 9000 255\n")


def sixteen_bit_png(levels):
    """Pillow cannot write one in colour."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = struct.pack(
        ">IIBBBBB", levels.shape[1], levels.shape[0], 16, {2: 4, 3: 2, 4: 6}[levels.shape[2]], 0, 0, 0
    )
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *((np.uint16, 0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        *((np.int32, 0, white) for white in (255, 65535, 2**31 - 1)),
        (np.int32, -1024, 3071),
        *((np.float32, *ends) for ends in ((0, 1), (0, 255), (-1, 1), (0, 4095))),
        *((kind, 0, white) for kind in ("RGB", "RGBA", "LA") for white in (4095, 65535)),
        (np.uint32, 0, 2**32 - 1),
        (np.float64, 0, 1),
        ("float colour", 0, 1),
    ],
)
def test_a_deep_ramp_runs_from_black_to_white(dtype, black, white):
    ramp = np.tile(np.linspace(black, white, 18), (4, 1))
    opaque, file = np.full_like(ramp, 65535), io.BytesIO()
    if channels := {"RGB": [ramp] * 3, "RGBA": [*[ramp] * 3, opaque], "LA": [ramp, opaque]}.get(dtype):
        data = sixteen_bit_png(np.stack(channels, axis=-1))
    else:
        levels = (
            np.stack([ramp] * 3, axis=-1).astype(np.float32)
            if dtype == "float colour"
            else ramp.astype(dtype)
        )
        tifffile.imwrite(file, levels, photometric="rgb" if levels.ndim == 3 else "minisblack")
        data = file.getvalue()
    assert checked_size(data) == (18, 4)
    np.testing.assert_allclose(np.asarray(decode_image(data))[0, :, 1], np.linspace(0, 255, 18), atol=1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0not TIFF at all", b"Exif\0\0II*\0\xff\xff\xff\x7f"])
def test_broken_exif_leaves_the_picture_as_it_lies(kind, exif):
    data = encoded(noise(0), kind, exif=exif)
    assert (
        checked_size(data) == (24, 12)
        and decode_image(data).tobytes() == decode_image(encoded(noise(0), kind)).tobytes()
    )
