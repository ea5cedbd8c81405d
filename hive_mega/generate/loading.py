"""Puts a model on its device, with the training kernels."""

from typing import Any

import torch
from torch import Tensor

from hive_mega.config import ModelConfig, Precision
from hive_mega.errors import UserError
from hive_mega.kernels.compiling import compile_in_place
from hive_mega.kernels.decode import StreamedProducts
from hive_mega.kernels.linear import ResidentLinear
from hive_mega.kernels.resident import choose_products, make_resident, resident_layers, storage_dtype
from hive_mega.model.hive import HiveModel
from hive_mega.model.vocabulary import Vocabulary
from hive_mega.model.weights import Weights

# A block runs for under a millisecond, so checks count, and on a CPU so does a fused multiply-add.
COMPILER_OPTIONS: dict[str, Any] = {
    "size_asserts": False,
    "assert_indirect_indexing": False,
    "cpp.enable_floating_point_contract_flag": "fast",
}


class StreamedHead(Vocabulary):
    """In a small model the head is a fifth of all that a token reads."""

    def __init__(self, weight: Tensor, products: StreamedProducts) -> None:
        super().__init__(0, 0)
        self.weight, self.product = weight, ResidentLinear(weight, products)  # type: ignore[assignment]
        compile_in_place(self.product, COMPILER_OPTIONS)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.product(hidden).float()


def choose_device(name: torch.device | str | None = None) -> torch.device:
    """The GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if str(name) not in ("cpu", *gpus, *(["cuda"] if gpus else [])):
        raise UserError(f"there is no device {name} here, only {', '.join(['cpu', *gpus])}")
    return torch.device(name)


def usual_precision(device: torch.device) -> Precision:
    return "bf16" if device.type == "cuda" else "fp32"


def load_model(
    config: ModelConfig,
    weights: Weights,
    precision: Precision | None = None,
    device: torch.device | str | None = None,
    compiled: bool = False,
) -> HiveModel:
    device = choose_device(device)
    precision = precision or usual_precision(device)
    products = choose_products(precision, device, compiled)
    model = HiveModel.from_weights(config, weights, storage_dtype(precision), device)
    model.eval().requires_grad_(False)
    if compiled and device.type == "cpu" and not products.is_fp8:
        products = StreamedProducts(products)
        model.head = StreamedHead(model.scorer.weight, products)
    make_resident(model, products)
    for layer in resident_layers(model):
        layer.prepare(backward=False)
    if compiled:
        blocks = [*model.prelude, *model.core, *model.coda]
        for part in (*blocks, model.adapter_state, *filter(None, [model.rule])):
            compile_in_place(part, COMPILER_OPTIONS)
    return model
