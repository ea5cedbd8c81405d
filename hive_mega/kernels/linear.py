"""A linear layer for weights that are used many times between two updates."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hive_mega.kernels.main_grad import main_grad

Operand = tuple[Any, ...]


class Products(Protocol):
    """A linear layer's matrix products in one precision."""

    is_fp8: bool

    def prepare(self, matrix: Tensor) -> Operand:
        """Cast, transpose or pack `matrix` (out, in) for `multiply`."""

    def multiply(self, x: Tensor, operand: Operand) -> Tensor:
        """x @ matrix.T"""

    def accumulate(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        """total += grad.T @ x, with `total` in fp32."""


class PlainProducts:
    """Products in the tensors' own precision."""

    is_fp8 = False

    def prepare(self, matrix: Tensor) -> Operand:
        return (matrix,)

    def multiply(self, x: Tensor, operand: Operand) -> Tensor:
        return x @ operand[0].T

    def accumulate(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        if x.is_cuda or x.dtype == total.dtype:
            _add_product(total, grad, x)
        else:
            total.add_(grad.T @ x)  # The CPU has no bf16 product with an fp32 result.


class PackedProducts(PlainProducts):
    """bf16 on a CPU, where oneDNN would otherwise reorder the weights in every call."""

    @staticmethod
    def suit(device: torch.device, dtype: torch.dtype) -> bool:
        return (
            device.type == "cpu" and dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )

    def prepare(self, matrix: Tensor) -> Operand:
        return (torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), 1024),)

    def multiply(self, x: Tensor, operand: Operand) -> Tensor:
        return _packed_product(x, operand[0])


@torch.library.custom_op("hive::add_product", mutates_args=("total",))
def _add_product(total: Tensor, grad: Tensor, x: Tensor) -> None:
    if x.dtype == total.dtype:
        total.addmm_(grad.T, x)
    else:
        torch.addmm(total, grad.T, x, out_dtype=total.dtype, out=total)


@torch.library.custom_op("hive::packed_product", mutates_args=())
def _packed_product(x: Tensor, packed: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


_packed_product.register_fake(lambda x, packed: x.new_empty(x.shape[0], packed.shape[0]))


class ResidentLinear(nn.Module):
    """Prepares its weight once per optimizer step, and adds its gradient straight into its main_grad."""

    def __init__(self, weight: Tensor, products: Products) -> None:
        super().__init__()
        self.weight = weight
        self.products = products
        self.release()

    @torch.no_grad()
    def prepare(self, backward: bool) -> None:
        self.operand = self.products.prepare(self.weight.detach())
        self.transposed = self.products.prepare(self.weight.detach().T) if backward else ()
        self.weight_grad = main_grad(self.weight)

    def release(self) -> None:
        """Forget the prepared weight, so that a stale one can never be used."""
        self.operand, self.transposed, self.weight_grad = (), (), None

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.products.multiply(x, self.operand)
        return _ResidentProduct.apply(
            x, self.weight, self.products, self.operand, self.transposed, self.weight_grad
        )


class _ResidentProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,  # Only here so that backward runs when x needs no gradient.
        products: Products,
        operand: Operand,
        transposed: Operand,
        weight_grad: Tensor | None,
    ) -> Tensor:
        ctx.products, ctx.transposed, ctx.weight_grad = products, transposed, weight_grad
        if weight_grad is not None:
            ctx.save_for_backward(x)
        return products.multiply(x, operand)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.weight_grad is not None:
            ctx.products.accumulate(ctx.weight_grad, grad, ctx.saved_tensors[0])
        grad_x = ctx.products.multiply(grad, ctx.transposed) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, None, None, None
