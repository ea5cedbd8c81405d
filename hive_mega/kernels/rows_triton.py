"""SwiGLU and rotation between two products, forward and backward, written in Triton.

One program holds a whole token in registers, so it reads a raw product once and writes the next product's
operand once. Inductor's kernels for the same work fall far short of the memory's bandwidth.

A raw product is [values] or, in FP8, [values, rows' scales, columns' scales]. With scales, the result is
cast as by `quantize_rows`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hive_mega.kernels.fp8 import FP8
from hive_mega.kernels.fp8_triton import FUSED_ADDS

ELEMENTS_PER_WARP, MOST_WARPS = 1024, 16


@torch.library.custom_op("hive::gate", mutates_args=())
def gate(product: list[Tensor]) -> list[Tensor]:
    """silu(gate) * up"""
    result, width = _gate_result(product), product[0].shape[1] // 2
    _gate[(len(product[0]),)](*_padded(result, 2), *_padded(product, 3), **_in_two_pieces(width))
    return result


@torch.library.custom_op("hive::gate_backward", mutates_args=())
def gate_backward(grad: list[Tensor], product: list[Tensor]) -> list[Tensor]:
    result = _gate_backward_result(grad, product)
    _gate_backward[(len(product[0]),)](
        *_padded(result, 2), *_padded(grad, 3), *_padded(product, 3), **_in_two_pieces(grad[0].shape[1])
    )
    return result


@torch.library.custom_op("hive::turn", mutates_args=())
def turn(product: list[Tensor], bias: Tensor, rotation: Tensor) -> list[Tensor]:
    """Queries and keys with their `bias` (2, heads, head_dim), rotated with the pairs apart, and values."""
    result = _turn_result(product, bias, rotation)
    _turn[(len(rotation),)](
        *result, *_padded(product, 3), bias.contiguous(), rotation.contiguous(), **_by_heads(result[0])
    )
    return result


@torch.library.custom_op("hive::turn_backward", mutates_args=())
def turn_backward(grads: list[Tensor], rotation: Tensor, cast: bool) -> list[Tensor]:
    result = _turn_backward_result(grads, rotation, cast)
    _turn_backward[(len(rotation),)](
        *_padded(result, 2), *_padded(grads, 3), rotation.contiguous(), **_by_heads(grads[0])
    )
    return result


@gate.register_fake
def _gate_result(product: list[Tensor]) -> list[Tensor]:
    return _empty_operand(product[0], product[0].shape[1] // 2, cast=len(product) > 1)


@gate_backward.register_fake
def _gate_backward_result(grad: list[Tensor], product: list[Tensor]) -> list[Tensor]:
    return _empty_operand(product[0], product[0].shape[1], cast=len(product) > 1)


@turn.register_fake
def _turn_result(product: list[Tensor], bias: Tensor, rotation: Tensor) -> list[Tensor]:
    for size, expected in zip(rotation.shape, (product[0].shape[0], 2, bias.shape[2] // 2), strict=True):
        torch._check(size == expected)
    return [product[0].new_empty(product[0].shape[0], *bias.shape[1:]) for _ in range(3)]


@turn_backward.register_fake
def _turn_backward_result(grads: list[Tensor], rotation: Tensor, cast: bool) -> list[Tensor]:
    return _empty_operand(grads[0], 3 * grads[0].shape[1] * grads[0].shape[2], cast)


def _empty_operand(like: Tensor, columns: int, cast: bool) -> list[Tensor]:
    rows = like.shape[0]
    if not cast:
        return [like.new_empty(rows, columns)]
    return [like.new_empty(rows, columns, dtype=FP8), like.new_empty(rows, 1, dtype=torch.float32)]


def _padded(tensors: list[Tensor], count: int) -> list[Tensor | None]:
    return [*(each.contiguous() for each in tensors), *[None] * (count - len(tensors))]


def _in_two_pieces(width: int) -> dict[str, int]:
    """Triton's sizes are powers of two, and the next one above 17,920 would be nearly half empty."""
    first = 1 << width.bit_length() - 1
    rest = triton.next_power_of_2(max(width - first, 1))
    return {"WIDTH": width, "FIRST": first, "REST": rest, **_launch_options(first)}


def _by_heads(like: Tensor) -> dict[str, int]:
    heads, pairs = like.shape[1], like.shape[2] // 2
    rows, columns = triton.next_power_of_2(heads), triton.next_power_of_2(pairs)
    return {
        "HEADS": heads,
        "PAIRS": pairs,
        "ROWS": rows,
        "COLUMNS": columns,
        **_launch_options(4 * rows * columns),
    }


def _launch_options(elements: int) -> dict[str, int]:
    return {"num_warps": max(1, min(MOST_WARPS, elements // ELEMENTS_PER_WARP)), **FUSED_ADDS}


@triton.jit
def _read(
    values: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    stride: int,
) -> tl.tensor:
    """Of this program's row, in fp32. The values pass the first-level cache by, which keeps the scales."""
    row = tl.program_id(0).to(tl.int64)
    x = tl.load(values + row * stride + column, inside, 0.0, cache_modifier=".cg").to(tl.float32)
    if by_row is not None:
        x *= tl.load(by_row + row) * tl.load(by_column + column, inside, 0.0).to(tl.float32)
    return x


@triton.jit
def _write(result: tl.tensor, x: tl.tensor, column: tl.tensor, inside: tl.tensor, stride: int) -> None:
    tl.store(result + tl.program_id(0).to(tl.int64) * stride + column, x.to(result.dtype.element_ty), inside)


@triton.jit
def _inverse_scale(scales: tl.tensor, magnitudes: tl.tensor) -> tl.tensor:
    """Stores the row's scale, as `scale_for` gives it."""
    least = tl.div_rn(tl.maximum(tl.max(magnitudes), 1e-30), 448.0)
    scale = (least.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2
    tl.store(scales + tl.program_id(0), scale)
    return tl.div_rn(1.0, scale)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.abs(a), tl.abs(b))


@triton.jit
def _gate_and_up(
    product: tl.tensor, by_row: tl.tensor, by_column: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    gate = _read(product, by_row, by_column, column, column < WIDTH, 2 * WIDTH)
    return gate, _read(product, by_row, by_column, WIDTH + column, column < WIDTH, 2 * WIDTH)


@triton.jit
def _gated(
    product: tl.tensor, by_row: tl.tensor, by_column: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    gate, up = _gate_and_up(product, by_row, by_column, column, WIDTH)
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _gate(
    result: tl.tensor,
    scales: tl.tensor,
    product: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    first, rest, inverse = tl.arange(0, FIRST), FIRST + tl.arange(0, REST), 1.0
    head = _gated(product, by_row, by_column, first, WIDTH)
    tail = _gated(product, by_row, by_column, rest, WIDTH)
    if scales is not None:
        inverse = _inverse_scale(scales, _larger(head, tl.max(tl.abs(tail))))
    _write(result, head * inverse, first, first < WIDTH, WIDTH)
    _write(result, tail * inverse, rest, rest < WIDTH, WIDTH)


@triton.jit
def _gate_gradients(
    grad: tl.tensor,
    grad_by_row: tl.tensor,
    grad_by_column: tl.tensor,
    product: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    gate, up = _gate_and_up(product, by_row, by_column, column, WIDTH)
    opening = tl.sigmoid(gate)
    passed = _read(grad, grad_by_row, grad_by_column, column, column < WIDTH, WIDTH) * opening
    return passed * up * (1 + gate * (1 - opening)), passed * gate


@triton.jit
def _gate_backward(
    result: tl.tensor,
    scales: tl.tensor,
    grad: tl.tensor,
    grad_by_row: tl.tensor,
    grad_by_column: tl.tensor,
    product: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    first, rest, inverse = tl.arange(0, FIRST), FIRST + tl.arange(0, REST), 1.0
    gate, up = _gate_gradients(grad, grad_by_row, grad_by_column, product, by_row, by_column, first, WIDTH)
    gate_tail, up_tail = _gate_gradients(
        grad, grad_by_row, grad_by_column, product, by_row, by_column, rest, WIDTH
    )
    if scales is not None:
        inverse = _inverse_scale(scales, _larger(_larger(gate, up), tl.max(_larger(gate_tail, up_tail))))
    _write(result, gate * inverse, first, first < WIDTH, 2 * WIDTH)
    _write(result, gate_tail * inverse, rest, rest < WIDTH, 2 * WIDTH)
    _write(result, up * inverse, WIDTH + first, first < WIDTH, 2 * WIDTH)
    _write(result, up_tail * inverse, WIDTH + rest, rest < WIDTH, 2 * WIDTH)


@triton.jit
def _pairs(
    rotation: tl.tensor, HEADS: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The column of each pair's first channel, which of them exist, and their cosine and sine."""
    head, pair = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside, angle = (head < HEADS) & (pair < PAIRS), rotation + tl.program_id(0) * 2 * PAIRS + pair
    cos, sin = tl.load(angle, pair < PAIRS, 0.0), tl.load(angle + PAIRS, pair < PAIRS, 0.0)
    return head * 2 * PAIRS + pair, inside, cos, sin


@triton.jit
def _turn(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    product: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    bias: tl.tensor,
    rotation: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    width: tl.constexpr = 2 * HEADS * PAIRS
    column, inside, cos, sin = _pairs(rotation, HEADS, PAIRS, ROWS, COLUMNS)
    for section in tl.static_range(3):
        place = section * width + column
        first = _read(product, by_row, by_column, place, inside, 3 * width)
        second = _read(product, by_row, by_column, place + PAIRS, inside, 3 * width)
        if section < 2:
            first += tl.load(bias + place, inside, 0.0).to(tl.float32)
            second += tl.load(bias + place + PAIRS, inside, 0.0).to(tl.float32)
            first, second = first * cos - second * sin, second * cos + first * sin
        result = q if section == 0 else k if section == 1 else v
        _write(result, first, column, inside, width)
        _write(result, second, column + PAIRS, inside, width)


@triton.jit
def _halves(
    grad: tl.tensor, column: tl.tensor, inside: tl.tensor, width: int, pairs: int
) -> tuple[tl.tensor, tl.tensor]:
    first = _read(grad, None, None, column, inside, width)
    return first, _read(grad, None, None, column + pairs, inside, width)


@triton.jit
def _turn_backward(
    result: tl.tensor,
    scales: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    rotation: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    width: tl.constexpr = 2 * HEADS * PAIRS
    column, inside, cos, sin = _pairs(rotation, HEADS, PAIRS, ROWS, COLUMNS)
    q_1, q_2 = _halves(q, column, inside, width, PAIRS)
    k_1, k_2 = _halves(k, column, inside, width, PAIRS)
    v_1, v_2 = _halves(v, column, inside, width, PAIRS)
    q_1, q_2 = q_1 * cos + q_2 * sin, q_2 * cos - q_1 * sin
    k_1, k_2 = k_1 * cos + k_2 * sin, k_2 * cos - k_1 * sin
    inverse, halves = 1.0, (q_1, q_2, k_1, k_2, v_1, v_2)
    if scales is not None:
        inverse = _inverse_scale(
            scales, _larger(_larger(_larger(q_1, q_2), _larger(k_1, k_2)), _larger(v_1, v_2))
        )
    for half in tl.static_range(6):
        _write(
            result, halves[half] * inverse, half // 2 * width + half % 2 * PAIRS + column, inside, 3 * width
        )
