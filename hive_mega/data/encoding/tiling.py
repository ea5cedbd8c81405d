"""InternVL's dynamic tiling: an image becomes a grid of square tiles and a thumbnail."""

from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image


class Grid(NamedTuple):
    columns: int
    rows: int

    @property
    def tiles(self) -> int:
        """Counting the thumbnail, which a single tile does not need."""
        cells = self.columns * self.rows
        return cells + (cells > 1)


def choose_grid(width: int, height: int, budget: int, tile_size: int) -> Grid:
    """The grid nearest in shape; of equally near ones, the largest that the image fills by over half."""
    best, best_gap = Grid(1, 1), float("inf")
    for grid in _grids(budget):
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
    rows = np.split(stretched[0].numpy(), grid.rows, axis=1)
    return [tile for row in rows for tile in np.split(row, grid.columns, axis=2)]


@cache
def _grids(budget: int) -> list[Grid]:
    return [
        Grid(columns, cells // columns)
        for cells in range(1, budget + 1)
        for columns in range(1, cells + 1)
        if cells % columns == 0
    ]
