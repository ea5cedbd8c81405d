"""A linear layer for weights that are used many times between two updates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hive_mega.kernels.main_grad import Operand, Term, add_term, main_grad


class Products:
    """A linear layer's matrix products, in the tensors' own precision. Subclasses have the others."""

    is_fp8 = False
    by_rows = True  # Whether a token can be cast without a look at the others.
    defers = False  # Whether all uses of a weight in a micro-batch give it one gradient product.

    def prepare(self, matrix: Tensor) -> Operand:
        """Cast, transpose or pack a weight (out, in)."""
        return (matrix,)

    def cast(self, x: Tensor) -> Operand:
        """The same for tokens (tokens, in)."""
        return (x,)

    def multiply(self, x: Operand, matrix: Operand, forward: bool) -> Tensor:
        """x @ matrix.T"""
        return x[0] @ matrix[0].T

    def raw(self, x: Operand, matrix: Operand, forward: bool) -> list[Tensor]:
        """The same, followed by any scales of its rows and columns, which the caller applies."""
        return [self.multiply(x, matrix, forward)]

    def accumulate(self, total: Tensor, terms: Sequence[Term], overwrite: bool) -> None:
        """Add the terms to the fp32 `total`, or replace it with their sum."""
        [((grad,), (x,))] = terms
        if x.dtype == total.dtype:
            total.addmm_(grad.T, x, beta=not overwrite)
        elif x.is_cuda:
            torch.addmm(total, grad.T, x, out_dtype=total.dtype, beta=int(not overwrite), out=total)
        else:  # The CPU has no bf16 product with an fp32 result.
            (total.copy_ if overwrite else total.add_)(grad.T @ x)


class PackedProducts(Products):
    """bf16 on a CPU, where oneDNN would otherwise reorder the weights in every call."""

    @staticmethod
    def suit(device: torch.device, dtype: torch.dtype) -> bool:
        return (
            device.type == "cpu" and dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )

    def prepare(self, matrix: Tensor) -> Operand:
        return (torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), 1024),)

    def multiply(self, x: Operand, matrix: Operand, forward: bool) -> Tensor:
        return _packed_product(x[0], matrix[0])


@torch.library.custom_op("hive::packed_product", mutates_args=())
def _packed_product(x: Tensor, packed: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


_packed_product.register_fake(lambda x, packed: x.new_empty(x.shape[0], packed.shape[0]))


class Projection(nn.Linear):
    """Declares that a `ResidentLinear` may take its place, and so that its products may be FP8."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)


class ResidentLinear(nn.Module):
    """Prepares its weight once per optimizer step, and hands its gradient straight to its main_grad."""

    def __init__(self, weight: Tensor, products: Products) -> None:
        super().__init__()
        self.weight = weight
        self.products = products
        self.operand: Operand = ()
        self.transposed: Operand = ()
        self.ticket = None
        if gradient := main_grad(weight):
            gradient.take_terms(products.accumulate, products.defers)
            self.ticket = gradient.ticket

    @torch.no_grad()
    def prepare(self, backward: bool) -> None:
        """Does nothing that has been done since the last `release`."""
        if self.transposed if backward else self.operand:
            return
        matrix = self._matrix()
        self.operand = self.operand or self._static(self.products.prepare(matrix))
        if backward:
            self.transposed = self._static(self.products.prepare(matrix.detach().T))

    def release(self) -> None:
        """Forget the prepared weight, so that a stale one can never be used."""
        self.operand, self.transposed = (), ()

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            return self.forward(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
        if not torch.is_grad_enabled():
            return self.products.multiply(self.products.cast(x), self.operand, forward=True)
        return self._recorded_product(x)

    def _matrix(self) -> Tensor:
        return self.weight.detach()

    def _recorded_product(self, x: Tensor) -> Tensor:
        return _ResidentProduct.apply(
            x, self.weight, self.products, self.operand, self.transposed, self.ticket
        )

    @staticmethod
    def _static(operand: Operand) -> Operand:
        for tensor in operand:  # Or its widths would be compiled as symbols, which rules out wide loads.
            torch._dynamo.mark_static(tensor)
        return operand


class _ResidentProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,  # Only here so that backward runs when x needs no gradient.
        products: Products,
        operand: Operand,
        transposed: Operand,
        ticket: Tensor | None,
    ) -> Tensor:
        ctx.products, ctx.transposed, ctx.ticket = products, transposed, ticket
        tokens = products.cast(x)
        if ticket is not None:
            ctx.save_for_backward(*tokens)
        return products.multiply(tokens, operand, forward=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens = ctx.products.cast(grad)
        if ctx.ticket is not None:
            add_term(ctx.ticket, list(tokens), list(ctx.saved_tensors))
        grad_x = (
            ctx.products.multiply(tokens, ctx.transposed, forward=False) if ctx.needs_input_grad[0] else None
        )
        return grad_x, None, None, None, None, None
