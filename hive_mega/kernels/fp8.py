"""FP8 products with current scaling, on torch's scaled matrix product.

Scales are powers of two, which shift only exponents. So a product can run unscaled, which is a GPU's fastest
kind, and whichever fused kernel reads its result applies the scales with no further rounding.
"""

from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from hive_mega.config import FP8_ALIGNMENT
from hive_mega.kernels.linear import Products
from hive_mega.kernels.main_grad import Operand, Term

FP8 = torch.float8_e4m3fn
_EXPONENT_BITS = 0x7F800000


def scale_for(largest: Tensor) -> Tensor:
    """The power of two that brings this magnitude into FP8's top binade."""
    least_scale = largest.clamp(min=1e-30) / torch.finfo(FP8).max
    return (least_scale.view(torch.int32) & _EXPONENT_BITS).view(torch.float32) * 2


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns FP8 values and each row's scale, with x close to values * scale.

    Short of underflow, how a number rounds depends neither on the other tokens of its micro-batch nor on
    how tensor parallelism cuts its row.
    """
    scale = scale_for(torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True, dtype=torch.float32))
    return (x * scale.reciprocal()).to(FP8).contiguous(), scale


def pad_tokens(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, -len(x) % FP8_ALIGNMENT))


class Fp8Products(Products):
    """One scale per token and per output channel; weight gradients, which sum over tokens, per channel."""

    is_fp8 = True

    def __init__(self, compiled: bool, defers: bool) -> None:
        self.defers = defers
        self.quantize_weight = torch.compile(quantize_rows, dynamic=False) if compiled else quantize_rows

    def prepare(self, matrix: Tensor) -> Operand:
        return self.quantize_weight(matrix)

    def cast(self, x: Tensor) -> Operand:
        return quantize_rows(x)

    def multiply(self, x: Operand, matrix: Operand, forward: bool) -> Tensor:
        product = unscaled_product(x[0], matrix[0], fast_accumulation=forward)
        return (product * x[1]).mul_(matrix[1].T).to(product.dtype)

    def raw(self, x: Operand, matrix: Operand, forward: bool) -> list[Tensor]:
        """Each token reads all the columns' scales. They are powers of two, which bf16 holds."""
        return [unscaled_product(x[0], matrix[0], fast_accumulation=forward), x[1], matrix[1].bfloat16()]

    def accumulate(self, total: Tensor, terms: Sequence[Term], overwrite: bool) -> None:
        (grad, grad_scale), (x, x_scale) = map(self.by_channels, zip(*terms, strict=True))
        self.store(total, unscaled_product(grad, x, fast_accumulation=False), grad_scale, x_scale, overwrite)

    def by_channels(self, pieces: Sequence[Operand]) -> Operand:
        """Pieces (tokens, channels), scaled by token, as one (channels, all tokens), scaled by channel."""
        return quantize_rows(pad_tokens(torch.cat([values.float() * scale for values, scale in pieces])).T)

    def store(
        self, total: Tensor, product: Tensor, by_row: Tensor, by_column: Tensor, overwrite: bool
    ) -> None:
        (total.copy_ if overwrite else total.add_)(product * by_row * by_column.T)


@torch.library.custom_op("hive::unscaled_product", mutates_args=())
def unscaled_product(a: Tensor, b: Tensor, fast_accumulation: bool) -> Tensor:
    """a @ b.T of FP8 values, in bf16."""
    a, b, one = a.contiguous(), b.contiguous(), _one(a.device)
    return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=fast_accumulation)


@unscaled_product.register_fake
def _(a: Tensor, b: Tensor, fast_accumulation: bool) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=torch.bfloat16)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)
