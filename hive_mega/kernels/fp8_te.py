"""FP8 products on Transformer Engine, with per-tensor current scaling."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from torch import Tensor
from transformer_engine.pytorch.cpp_extensions import general_gemm

from hive_mega.errors import UserError
from hive_mega.kernels.fp8 import pad_tokens
from hive_mega.kernels.linear import Products
from hive_mega.kernels.main_grad import Operand, Term

E4M3 = tex.DType.kFloat8E4M3


class TransformerEngineProducts(Products):
    """Calls the quantizer and the product directly: te.Linear's cache assumes one use per micro-batch."""

    is_fp8, by_rows = True, False

    def __init__(self) -> None:
        available, reason = te.is_fp8_available(return_reason=True)
        if not available:
            raise UserError(f"precision=fp8_te cannot run here: {reason}")

    def prepare(self, matrix: Tensor) -> Operand:
        quantized = _quantize(matrix, transposed=False)
        return quantized._data, quantized._scale_inv

    def multiply(self, x: Operand, matrix: Operand, forward: bool) -> Tensor:
        return _product(x[0], *matrix, forward)

    def accumulate(self, total: Tensor, terms: Sequence[Term], overwrite: bool) -> None:
        [((grad,), (x,))] = terms
        general_gemm(
            *(_quantize(pad_tokens(each), transposed=True) for each in (x, grad)),
            out_dtype=total.dtype,
            layout="NT",
            out=total,
            accumulate=not overwrite,
            use_split_accumulator=True,
            grad=True,
        )


@torch.library.custom_op("hive::te_product", mutates_args=())
def _product(x: Tensor, values: Tensor, scale: Tensor, fast_accumulation: bool) -> Tensor:
    """An operator, so that compiled graphs stay whole. In the TN layout general_gemm(A, B) is B @ A.T."""
    matrix = te.Float8TensorStorage(data=values, fp8_scale_inv=scale, fp8_dtype=E4M3)
    tokens = _quantize(x, transposed=False)
    return general_gemm(matrix, tokens, out_dtype=x.dtype, use_split_accumulator=not fast_accumulation)[0]


_product.register_fake(lambda x, values, scale, fast_accumulation: x.new_empty(x.shape[0], values.shape[0]))


def _quantize(x: Tensor, transposed: bool) -> Any:
    return tex.quantize(x.contiguous(), _quantizer(x.device, transposed))


@cache
def _quantizer(device: torch.device, transposed: bool) -> Any:
    # Hopper makes a transposed copy only together with a plain one.
    quantizer = te.Float8CurrentScalingQuantizer(
        E4M3, device, rowwise=True, columnwise=transposed, force_pow_2_scales=True
    )
    quantizer.internal = True  # Bare storage, not a tensor subclass.
    return quantizer
