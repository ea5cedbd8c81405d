"""On a GPU, the MLP and Huginn's attention with written kernels between their resident products."""

from typing import Any

import torch
from torch import Tensor, nn

from hive_mega.kernels import rows_triton
from hive_mega.kernels.linear import Products, ResidentLinear
from hive_mega.kernels.main_grad import Operand, add_term
from hive_mega.model.backbones.huginn import Attention, pairs_apart
from hive_mega.model.backbones.layers import GatedMLP
from hive_mega.model.contexts import Context

Prepared = tuple[Operand, Operand, Tensor | None]  # A resident layer's operand, transpose and ticket.


def fuse_layers(block: nn.Module) -> None:
    """Layers with LoRA or with a bias, and those of a user's own classes, stay as they are."""
    for name, layer in list(block.named_modules()):
        if any(type(child) is not ResidentLinear for child in layer.children()):
            continue
        if type(layer) is GatedMLP and layer.fc_bias is None:
            block.set_submodule(name, FusedMLP(layer))
        elif type(layer) is Attention and layer.in_split_order:
            block.set_submodule(name, FusedAttention(layer))


class FusedMLP(nn.Module):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.fc, self.proj = plain.fc, plain.proj

    def forward(self, x: Tensor) -> Tensor:
        return _MLP.apply(x, self.fc.weight, self.fc.products, _prepared(self.fc), _prepared(self.proj))


class FusedAttention(nn.Module):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.Wqkv, self.qk_bias, self.proj = plain.Wqkv, plain.qk_bias, plain.proj

    def forward(self, x: Tensor, context: Context) -> Tensor:
        qkv, bias = self.Wqkv, pairs_apart(self.qk_bias[:, 0])
        q, k, v = _Heads.apply(x, qkv.weight, bias, context.rotation, qkv.products, _prepared(qkv))
        return self.proj(context.attend(q, k, v).flatten(-2))


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, products: Products, fc: Prepared, proj: Prepared
    ) -> Tensor:
        """`weight` is only here so that backward runs when x needs no gradient."""
        tokens = products.cast(x)
        product = products.raw(tokens, fc[0], forward=True)
        hidden = tuple(rows_triton.gate(product))
        ctx.products, ctx.fc, ctx.proj, ctx.parts = products, fc, proj, (len(product), len(tokens))
        ctx.save_for_backward(*product, *(() if fc[2] is None else tokens + hidden))
        return products.multiply(hidden, proj[0], forward=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        products, saved, (raw, cast) = ctx.products, list(ctx.saved_tensors), ctx.parts
        upstream = products.cast(grad)
        _add_term(ctx.proj, upstream, saved[raw + cast :])
        passed = products.raw(upstream, ctx.proj[1], forward=False)
        inner = tuple(rows_triton.gate_backward(passed, saved[:raw]))
        _add_term(ctx.fc, inner, saved[raw : raw + cast])
        return products.multiply(inner, ctx.fc[1], forward=False), None, None, None, None


class _Heads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, rotation: Tensor, products: Products, qkv: Prepared
    ) -> tuple[Tensor, ...]:
        tokens = products.cast(x)
        ctx.products, ctx.qkv = products, qkv
        ctx.save_for_backward(rotation, *(() if qkv[2] is None else tokens))
        return tuple(rows_triton.turn(products.raw(tokens, qkv[0], forward=True), bias, rotation))

    @staticmethod
    def backward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor | None, ...]:
        products, (rotation, *tokens) = ctx.products, ctx.saved_tensors
        inner = tuple(rows_triton.turn_backward([q, k, v], rotation, products.is_fp8))
        _add_term(ctx.qkv, inner, tokens)
        bias = torch.stack([_unrotated_sum(each, rotation) for each in (q, k)])
        return products.multiply(inner, ctx.qkv[1], forward=False), None, bias, None, None, None


def _unrotated_sum(grad: Tensor, rotation: Tensor) -> Tensor:
    """Over the tokens. The halves are joined only after it, since a kernel that joins them is slow."""
    (first, second), (cos, sin) = grad.float().chunk(2, dim=-1), rotation.split(1, dim=-2)
    halves = first * cos + second * sin, second * cos - first * sin
    return torch.cat([half.sum(0) for half in halves], dim=-1).to(grad.dtype)


def _prepared(layer: ResidentLinear) -> Prepared:
    """Without gradients it names no transpose, so that one graph serves whether that is prepared or not."""
    return layer.operand, layer.transposed if torch.is_grad_enabled() else (), layer.ticket


def _add_term(layer: Prepared, grad: Operand, x: list[Tensor]) -> None:
    if layer[2] is not None:
        add_term(layer[2], list(grad), x)
