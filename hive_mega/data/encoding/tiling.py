"""An image becomes a grid of square tiles and a thumbnail, in InternVL's way or in SmolVLM's."""

import math
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

Family = Literal["hive", "smolvlm", "internvl"]
LONGEST_EDGE = 4096  # That SmolVLM's processor enlarges an image to.


class Grid(NamedTuple):
    columns: int
    rows: int

    @property
    def tiles(self) -> int:
        """Counting the thumbnail, which a single tile does not need."""
        cells = self.columns * self.rows
        return cells + (cells > 1)


def choose_grid(width: int, height: int, budget: int, tile_size: int, fewest: int = 1) -> Grid:
    """InternVL's: the nearest in shape; of equals, the largest that the image fills by over half."""
    best, best_gap = Grid(1, 1), float("inf")
    for grid in _grids(min(fewest, budget), budget):
        gap = abs(width / height - grid.columns / grid.rows)
        fills_half = 2 * width * height > grid.columns * grid.rows * tile_size**2
        if gap < best_gap or (gap == best_gap and fills_half):
            best, best_gap = grid, gap
    return best


def cut_tiles(image: Image.Image, grid: Grid, tile_size: int) -> list[np.ndarray]:
    """An RGB image's tiles by rows, then its thumbnail, each uint8 (3, tile_size, tile_size)."""
    pixels = np.array(image)
    grids = [grid] if grid.tiles == 1 else [grid, Grid(1, 1)]
    return [tile for each in grids for tile in _stretch_and_cut(pixels, each, tile_size)]


def _stretch_and_cut(pixels: np.ndarray, grid: Grid, size: int) -> list[np.ndarray]:
    import torch

    # With antialiasing, this is Pillow's bicubic filter at three times Pillow's speed.
    stretched = torch.nn.functional.interpolate(
        torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2),
        (grid.rows * size, grid.columns * size),
        mode="bicubic",
        antialias=True,
    )
    return _cut(stretched[0].numpy(), grid)


def choose_smolvlm_grid(width: int, height: int, budget: int, tile_size: int) -> Grid:
    """The longer side fills the largest square within the budget, and the shorter is rounded up."""
    side = max(1, min(math.isqrt(budget), LONGEST_EDGE // tile_size))
    width, height = _with_longest_edge(width, height, side * tile_size)
    # The processor derives the shorter side once more, which in floats can lose a pixel.
    shorter = int(width / (width / height)) if width >= height else int(height * (width / height))
    across = max(1, math.ceil(shorter / tile_size))
    return Grid(side, across) if width >= height else Grid(across, side)


def cut_smolvlm_tiles(image: Image.Image, grid: Grid, tile_size: int) -> list[np.ndarray]:
    """As `cut_tiles`. Each resizing starts from the last one's pixels, as in its processor."""
    lanczos = Image.Resampling.LANCZOS
    image = image.resize(_with_longest_edge(*image.size, max(grid) * tile_size), lanczos)
    image = image.resize((grid.columns * tile_size, grid.rows * tile_size), lanczos)
    tiles = _cut(np.asarray(image).transpose(2, 0, 1), grid)
    if grid.tiles > 1:
        tiles.append(np.asarray(image.resize((tile_size, tile_size), lanczos)).transpose(2, 0, 1))
    return tiles


def _with_longest_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    """The other side is made even."""
    shorter = int(edge / (width / height)) if width >= height else int(edge * (width / height))
    shorter = max(1, shorter + shorter % 2)
    return (edge, shorter) if width >= height else (shorter, edge)


def _cut(pixels: np.ndarray, grid: Grid) -> list[np.ndarray]:
    rows = np.split(pixels, grid.rows, axis=1)
    return [tile for row in rows for tile in np.split(row, grid.columns, axis=2)]


@cache
def _grids(fewest: int, budget: int) -> list[Grid]:
    return [
        Grid(columns, cells // columns)
        for cells in range(fewest, budget + 1)
        for columns in range(1, cells + 1)
        if cells % columns == 0
    ]
