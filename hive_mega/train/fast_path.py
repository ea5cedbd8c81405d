"""Turns the plain model into the fast one: resident linear layers, then recomputation, then compilation."""

import torch
from torch import Tensor, nn
from torch._dynamo.decorators import mark_static, mark_unbacked
from torch.utils.checkpoint import checkpoint

from hive_mega.config import Recompute
from hive_mega.kernels.compiling import compile_in_place
from hive_mega.kernels.fp8 import Fp8Products
from hive_mega.kernels.linear import Products
from hive_mega.kernels.resident import make_resident, resident_layers
from hive_mega.model.hive import HiveModel

USUAL_TILES = 4  # In a micro-batch on a CPU. It guides the compiler, and limits nothing.


class Recomputed(nn.Module):
    """Keeps only its inputs for the backward pass."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: object) -> Tensor:
        if not torch.is_grad_enabled():
            return self.inner(*inputs)
        return checkpoint(self.inner, *inputs, use_reentrant=False, preserve_rng_state=False)


class AnyTileCount(nn.Module):
    """Around a compiled block of the encoder, which would compile again for a lone tile."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        tiles = len(x)
        if not x.is_cuda:
            mark_unbacked(x, 0, hint_override=USUAL_TILES)
        elif tiles == 1:  # One tile hardly busies a GPU, whose kernels index faster with a bounded size.
            x = x.repeat(2, 1, 1)
        mark_static(x, 1)
        y = self.inner(x)
        return y if len(y) == tiles else y[:tiles]


def use_written_kernels(module: nn.Module) -> None:
    """If its resident layers are on a GPU, in bf16 or our own FP8. Triton needs a C compiler."""
    layers = resident_layers(module)
    if any(each.products.by_rows and each.weight.is_cuda and each.weight.itemsize == 2 for each in layers):
        from hive_mega.train.fused_layers import fuse_layers

        fuse_layers(module)


def accelerate(model: HiveModel, products: Products, recompute: Recompute, compiled: bool) -> None:
    make_resident(model, products)
    stacks = [model.prelude, model.core, model.coda, *([model.vision.encoder.blocks] if model.vision else [])]
    for stack in stacks:
        for name, block in list(stack.named_children()):
            if compiled:
                use_written_kernels(block)
            if recompute == "selective":
                block.mlp = Recomputed(block.get_submodule("mlp"))
            elif recompute == "full":
                stack.set_submodule(name, Recomputed(block))
            if compiled:
                compile_in_place(stack.get_submodule(name))
    if compiled and model.vision:
        blocks = model.vision.encoder.blocks
        for name, block in list(blocks.named_children()):
            blocks.set_submodule(name, AnyTileCount(block))
    # In other precisions the adapter's halves are bare products, with nothing to fuse.
    if compiled and isinstance(products, Fp8Products):
        for half in filter(resident_layers, (model.adapter_state, model.adapter_input)):
            compile_in_place(half)
    if compiled and model.rule:
        compile_in_place(model.rule)
