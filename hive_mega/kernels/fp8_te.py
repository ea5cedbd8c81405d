"""FP8 products on Transformer Engine, with per-tensor current scaling."""

import torch
import transformer_engine.pytorch as te
from torch import Tensor
from transformer_engine.pytorch.cpp_extensions import general_gemm

from hive_mega.errors import UserError
from hive_mega.kernels.fp8 import pad_tokens
from hive_mega.kernels.linear import Operand


class TransformerEngineProducts:
    """Calls the quantizer and the product directly: te.Linear's cache assumes one use per micro-batch."""

    is_fp8 = True

    def __init__(self, device: torch.device) -> None:
        available, reason = te.is_fp8_available(return_reason=True)
        if not available:
            raise UserError(f"precision=fp8_te cannot run here: {reason}")
        self.by_rows, self.by_columns = (
            te.Float8CurrentScalingQuantizer(
                te.DType.kFloat8E4M3, device, rowwise=rowwise, columnwise=not rowwise, force_pow_2_scales=True
            )
            for rowwise in (True, False)
        )

    def prepare(self, matrix: Tensor) -> Operand:
        return (self.by_rows(matrix.contiguous()),)

    @torch.compiler.disable
    def multiply(self, x: Tensor, operand: Operand) -> Tensor:
        # In the default TN layout general_gemm(A, B) is B @ A.T.
        y, *_ = general_gemm(
            operand[0], self.by_rows(pad_tokens(x)), out_dtype=x.dtype, use_split_accumulator=True
        )
        return y[: len(x)].detach()

    @torch.compiler.disable
    def accumulate(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        general_gemm(
            self.by_columns(pad_tokens(x)),
            self.by_columns(pad_tokens(grad)),
            out_dtype=total.dtype,
            layout="NT",
            out=total,
            accumulate=True,
            use_split_accumulator=True,
            grad=True,
        )
