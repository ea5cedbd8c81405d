"""Triton kernels for the steps of fp8.py that go down columns, which compiled torch code does slowly."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hive_mega.kernels.fp8 import FP8, Fp8Products, scale_for
from hive_mega.kernels.main_grad import Operand

TILE_ROWS, TILE_COLUMNS = 64, 128  # Each piece's tokens are padded to whole tiles.
TILES_PER_MAXIMUM = 8  # Fewer atomic operations.
FUSED_ADDS = {"enable_fp_fusion": True}  # Triton warns that its default is about to change.


class TritonFp8Products(Fp8Products):
    """The same numbers as its parent's."""

    def prepare(self, matrix: Tensor) -> Operand:
        if matrix.is_contiguous():
            return super().prepare(matrix)
        return _transposed([(matrix.T, None)], [matrix.shape[1]])

    def by_channels(self, pieces: Sequence[Operand]) -> Operand:
        return _transposed(pieces, [triton.cdiv(len(values), TILE_ROWS) * TILE_ROWS for values, _ in pieces])

    def store(
        self, total: Tensor, product: Tensor, by_row: Tensor, by_column: Tensor, overwrite: bool
    ) -> None:
        rows, columns = total.shape
        _store[_grid(rows, columns)](
            total,
            product,
            by_row,
            by_column,
            rows,
            columns,
            overwrite,
            TILE_ROWS,
            TILE_COLUMNS,
            **FUSED_ADDS,
            num_warps=8,
        )


def _transposed(pieces: Sequence[Any], rooms: list[int]) -> Operand:
    """Piece i, times its rows' scales if it has any, fills `rooms[i]` columns of the result."""
    pieces = [(values.contiguous(), by_row) for values, by_row in pieces]
    columns, device = pieces[0][0].shape[1], pieces[0][0].device
    largest = torch.zeros(columns, 1, device=device)
    for values, by_row in pieces:
        grid = _grid(triton.cdiv(len(values), TILES_PER_MAXIMUM), columns)
        _raise_maxima[grid](
            largest,
            values,
            by_row,
            len(values),
            columns,
            TILE_ROWS,
            TILE_COLUMNS,
            TILES_PER_MAXIMUM,
            **FUSED_ADDS,
        )
    scale, result = scale_for(largest), torch.empty(columns, sum(rooms), dtype=FP8, device=device)
    for (values, by_row), room, end in zip(pieces, rooms, accumulate(rooms), strict=True):
        _transpose[_grid(room, columns)](
            result[:, end - room : end],
            values,
            by_row,
            scale,
            len(values),
            room,
            sum(rooms),
            columns,
            TILE_ROWS,
            TILE_COLUMNS,
            **FUSED_ADDS,
        )
    return result, scale


def _grid(rows: int, columns: int) -> tuple[int, int]:
    return triton.cdiv(columns, TILE_COLUMNS), triton.cdiv(rows, TILE_ROWS)


@triton.jit
def _load_tile(
    values: tl.tensor, by_row: tl.tensor, row: tl.tensor, column: tl.tensor, rows: int, columns: int
) -> tl.tensor:
    """In fp32, and zero beyond the matrix's edges."""
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tile = tl.load(values + row[:, None].to(tl.int64) * columns + column[None, :], inside, 0.0).to(tl.float32)
    if by_row is not None:
        tile *= tl.load(by_row + row, row < rows, 0.0)[:, None]
    return tile


@triton.jit(do_not_specialize=["rows"])
def _raise_maxima(
    largest: tl.tensor,
    values: tl.tensor,
    by_row: tl.tensor,
    rows: int,
    columns: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    seen = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        row = (tl.program_id(1) * TILES + tile) * ROWS + tl.arange(0, ROWS)
        seen = tl.maximum(seen, tl.abs(_load_tile(values, by_row, row, column, rows, columns)))
    tl.atomic_max(largest + column, tl.max(seen, 0), column < columns, sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def _transpose(
    result: tl.tensor,
    values: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    rows: int,
    room: int,
    stride: int,
    columns: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    inverse = tl.div_rn(1.0, tl.load(by_column + column, column < columns, 1.0))
    tile = _load_tile(values, by_row, row, column, rows, columns) * inverse[None, :]
    inside = (row < room)[:, None] & (column < columns)[None, :]
    tl.store(result + column[None, :].to(tl.int64) * stride + row[:, None], tile.to(tl.float8e4nv), inside)


@triton.jit
def _store(
    total: tl.tensor,
    product: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    rows: int,
    columns: int,
    OVERWRITE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    tile = _load_tile(product, by_row, row, column, rows, columns)
    tile *= tl.load(by_column + column, column < columns)[None, :]
    if not OVERWRITE:
        tile += _load_tile(total, None, row, column, rows, columns)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(total + row[:, None].to(tl.int64) * columns + column[None, :], tile, inside)
