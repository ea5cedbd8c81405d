"""Gives a model's linear layers the products of a precision, and weights prepared for many uses."""

import torch
from torch import Tensor, nn

from hive_mega.config import FP8_ALIGNMENT, Precision
from hive_mega.errors import UserError
from hive_mega.kernels.fp8 import Fp8Products
from hive_mega.kernels.linear import PackedProducts, Products, Projection, ResidentLinear
from hive_mega.kernels.lora import LoraLinear


def storage_dtype(precision: Precision) -> torch.dtype:
    return torch.float32 if precision == "fp32" else torch.bfloat16


def choose_products(
    precision: Precision, device: torch.device, compiled: bool, defers: bool = False
) -> Products:
    on_cpu = device.type == "cpu"
    if precision == "fp8_te":
        if on_cpu:
            raise UserError("precision=fp8_te needs a GPU; precision=fp8 also runs on a CPU")
        try:
            from hive_mega.kernels.fp8_te import TransformerEngineProducts
        except (ImportError, OSError, RuntimeError) as error:
            raise UserError(
                f"precision=fp8_te needs Transformer Engine, from the 'te' extra: {error}"
            ) from None
        return TransformerEngineProducts()
    if precision == "fp8":
        if not on_cpu and torch.cuda.get_device_capability(device) < (8, 9):
            raise UserError(f"the {torch.cuda.get_device_name(device)} has no FP8; use precision=bf16")
        if on_cpu or not compiled:
            return Fp8Products(compiled, defers)
        from hive_mega.kernels.fp8_triton import TritonFp8Products

        return TritonFp8Products(compiled, defers)
    return PackedProducts() if PackedProducts.suit(device, storage_dtype(precision)) else Products()


def make_resident(module: nn.Module, products: Products) -> None:
    for name, layer in list(module.named_modules()):
        if type(layer) is Projection and not layer.weight.is_meta:  # A subclass would lose its forward.
            weight, lora = layer.weight, getattr(layer, "lora", None)
            if products.is_fp8 and weight.is_cuda:
                _check_fp8_widths(name, weight)
            resident = LoraLinear(weight, products, lora) if lora else ResidentLinear(weight, products)
            module.set_submodule(name, resident)


def _check_fp8_widths(name: str, weight: Tensor) -> None:
    """A job checks its backbone's before it starts. That leaves a rule's layers, and generation."""
    if any(size % FP8_ALIGNMENT for size in weight.shape):
        raise UserError(
            f"FP8 needs multiples of {FP8_ALIGNMENT}, but {name} is {len(weight)} x {weight.shape[1]}; "
            "use bf16"
        )


def resident_layers(module: nn.Module) -> list[ResidentLinear]:
    return [layer for layer in module.modules() if isinstance(layer, ResidentLinear)]


def treats_tokens_alone(module: nn.Module) -> bool:
    """False if a token's rounding depends on the others that pass with it."""
    return all(layer.products.by_rows for layer in resident_layers(module))
