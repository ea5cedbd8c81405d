"""FP8 products with current scaling, on torch's scaled matrix product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hive_mega.kernels.linear import Operand

FP8 = torch.float8_e4m3fn
ALIGNMENT = 16  # The summed dimension of an FP8 product must be a multiple of this.
_EXPONENT_BITS = 0x7F800000


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns FP8 values and each row's scale, with x close to values * scale.

    A power of two shifts only exponents. So, short of underflow, how a number rounds depends neither on
    the other tokens of its micro-batch nor on how tensor parallelism cuts its row.
    """
    largest = x.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30)
    least_scale = largest / torch.finfo(FP8).max
    scale = (least_scale.view(torch.int32) & _EXPONENT_BITS).view(torch.float32) * 2
    return (x.float() * scale.reciprocal()).to(FP8).contiguous(), scale


def unscaled_product(a: Tensor, b: Tensor, fast_accumulation: bool) -> Tensor:
    """a @ b.T of FP8 values, in bf16."""
    one = torch.ones((), device=a.device)
    return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=fast_accumulation)


def pad_tokens(x: Tensor) -> Tensor:
    """Zero rows up to an aligned count. Always some: a branch on the count would compile twice."""
    return F.pad(x, (0, 0, 0, (x.shape[0] // ALIGNMENT + 1) * ALIGNMENT - x.shape[0]))


class Fp8Products:
    """One scale per token and per output channel; weight gradients, which sum over tokens, per channel."""

    is_fp8 = True

    def __init__(self, compiled: bool) -> None:
        self.quantize_weight = torch.compile(quantize_rows, dynamic=False) if compiled else quantize_rows

    def prepare(self, matrix: Tensor) -> Operand:
        return self.quantize_weight(matrix)

    def multiply(self, x: Tensor, operand: Operand) -> Tensor:
        return _scaled_product(*quantize_rows(x), *operand)

    def accumulate(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        total.add_(_scaled_product(*quantize_rows(pad_tokens(grad).T), *quantize_rows(pad_tokens(x).T)))


@torch.library.custom_op("hive::scaled_product", mutates_args=())
def _scaled_product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """(a * a_scale) @ (b * b_scale).T"""
    a, b = a.contiguous(), b.contiguous()
    return torch._scaled_mm(a, b.T, a_scale.reshape(-1, 1), b_scale.reshape(1, -1), out_dtype=torch.bfloat16)


@_scaled_product.register_fake
def _(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=torch.bfloat16)
