"""Before an FP8 run starts: do its kernels agree with bf16 on this machine?"""

import copy

import torch
from torch import Tensor, nn

from hive_mega.config import BackboneConfig
from hive_mega.errors import UserError, first_line
from hive_mega.kernels.compiling import compile_in_place
from hive_mega.kernels.linear import Products
from hive_mega.kernels.main_grad import attach_main_grad
from hive_mega.kernels.resident import make_resident, resident_layers
from hive_mega.model.backbones import backbone_of
from hive_mega.model.contexts import PackedContext
from hive_mega.model.traits import use_split_order
from hive_mega.train.fast_path import use_written_kernels

MAX_RELATIVE_ERROR = 0.15  # Sound FP8 products stay below 0.08.
# Two samples, and a token count that is not aligned. The kernels are tuned for it, and then train.
BOUNDS = {"cpu": (0, 37, 131), "cuda": (0, 999, 4099)}


def check_fp8_kernels(
    backbone: BackboneConfig, products: Products, device: torch.device, compiled: bool
) -> None:
    bounds = BOUNDS[device.type]
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        plain = backbone_of(backbone).block().bfloat16()
        use_split_order(plain)  # As in training.
        x, upstream = torch.randn(2, bounds[-1], backbone.width, dtype=torch.bfloat16)
        rotation = backbone_of(backbone).rotation(torch.arange(bounds[-1]))
        context = PackedContext(rotation, torch.tensor(bounds, dtype=torch.int32), bounds[-1])

    def results(block: nn.Module, in_fp8: bool) -> dict[str, Tensor | None]:
        gradients = {name: attach_main_grad(parameter) for name, parameter in block.named_parameters()}
        if in_fp8:
            make_resident(block, products)
        if in_fp8 and compiled:
            use_written_kernels(block)
            compile_in_place(block)
        for layer in resident_layers(block):
            layer.prepare(backward=True)
        leaf = x.clone().requires_grad_()
        output = block(leaf, context)
        output.backward(upstream)
        matrices = {
            f"gradient of {name}": each.finish() for name, each in gradients.items() if each.total.ndim == 2
        }
        return {"output": output.detach(), "input gradient": leaf.grad, **matrices}

    try:
        fp8_results = results(copy.deepcopy(plain), in_fp8=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as failure:  # Such as a torch whose CPU has no FP8 product.
        raise UserError(f"FP8 cannot run here; use precision=bf16. {first_line(failure)}") from None
    for (name, expected), actual in zip(
        results(plain, in_fp8=False).items(), fp8_results.values(), strict=True
    ):
        assert expected is not None and actual is not None
        error = float((actual.float() - expected.float()).norm() / expected.float().norm())
        if not error <= MAX_RELATIVE_ERROR:
            raise UserError(
                f"FP8 disagrees with bf16 here: a block's {name} is off by {error:.0%}; use precision=bf16"
            )
