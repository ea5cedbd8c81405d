"""A resident layer whose weight is frozen, and learns through two thin factors."""

from typing import Any

import torch
from torch import Tensor, nn

from hive_mega.kernels.linear import Products, ResidentLinear
from hive_mega.kernels.main_grad import Operand, add_term, main_grad


class Factors(nn.Module):
    """They add scale * b @ a to a weight (out, in)."""

    def __init__(self, weight: Tensor, rank: int, scale: float) -> None:
        super().__init__()
        self.a = nn.Parameter(weight.new_empty(rank, weight.shape[1]))
        self.b = nn.Parameter(weight.new_empty(weight.shape[0], rank))
        self.scale = scale


def merge(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """It adds up in fp32, and rounds only its result."""
    if weight.is_cuda and weight.dtype != torch.float32:  # cuBLAS would round the product before the sum.
        update = torch.mm(b, a, out_dtype=torch.float32)
        return torch.add(weight, update, alpha=scale, out=torch.empty_like(weight))
    return torch.addmm(weight, b, a, alpha=scale)


class LoraLinear(ResidentLinear):
    """Prepares the merged weight, so the factors cost nothing until a backward pass wants their gradients."""

    def __init__(self, weight: Tensor, products: Products, lora: Factors) -> None:
        super().__init__(weight, products)
        self.lora = lora
        self.scaled: Operand = ()
        self.tickets: Operand = ()
        for gradient in filter(None, map(main_grad, (lora.a, lora.b))):
            gradient.take_terms(Products().accumulate, defer=False)  # Too thin to gain from FP8.
            self.tickets += (gradient.ticket,)

    @torch.no_grad()
    def prepare(self, backward: bool) -> None:
        super().prepare(backward)
        if backward and not self.scaled:
            self.scaled = self._static((self.lora.a * self.lora.scale, self.lora.b * self.lora.scale))

    def release(self) -> None:
        super().release()
        self.scaled = ()

    def _matrix(self) -> Tensor:
        return merge(self.weight, self.lora.a, self.lora.b, self.lora.scale)

    def _recorded_product(self, x: Tensor) -> Tensor:
        return _LoraProduct.apply(
            x, self.lora.a, self.products, self.operand, self.transposed, self.scaled, self.tickets
        )


class _LoraProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        factor: Tensor,  # Only here so that backward runs when x needs no gradient.
        products: Products,
        operand: Operand,
        transposed: Operand,
        scaled: Operand,
        tickets: Operand,
    ) -> Tensor:
        ctx.products, ctx.transposed, ctx.scaled, ctx.tickets = products, transposed, scaled, tickets
        ctx.save_for_backward(x)
        return products.multiply(products.cast(x), operand, forward=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Four thin products. The whole weight's gradient, grad.T @ x, is never formed."""
        (x,), (a, b), (for_a, for_b) = ctx.saved_tensors, ctx.scaled, ctx.tickets
        add_term(for_a, [grad @ b], [x])
        add_term(for_b, [grad], [x @ a.T])
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = ctx.products.multiply(ctx.products.cast(grad), ctx.transposed, forward=False)
        return grad_x, None, None, None, None, None, None
