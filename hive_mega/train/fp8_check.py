"""Before an FP8 run starts: do its shapes suit FP8, and do its kernels agree with bf16 on this machine?"""

import copy

import torch
from torch import Tensor

from hive_mega.config import BackboneConfig
from hive_mega.errors import UserError
from hive_mega.kernels.compiling import compile_in_place
from hive_mega.kernels.fp8 import ALIGNMENT
from hive_mega.kernels.linear import Products
from hive_mega.kernels.main_grad import attach_main_grad
from hive_mega.model.blocks import Block, PackedContext, rotation_at
from hive_mega.model.resident import make_resident, prepared
from hive_mega.schedule.placement import split_evenly

MAX_RELATIVE_ERROR = 0.15  # Sound FP8 products stay below 0.08.
BOUNDS = (0, 37, 131)  # Two samples, and a token count that is not aligned.


def check_fp8_shapes(backbone: BackboneConfig, tensor: int) -> None:
    widths = {"model.backbone.width": backbone.width, "model.backbone.mlp_width": backbone.mlp_width}
    for heads in split_evenly(backbone.heads, tensor):
        widths[f"the width of a rank's {len(heads)} heads"] = len(heads) * backbone.head_dim
    for name, width in widths.items():
        if width % ALIGNMENT:
            raise UserError(f"FP8 needs multiples of {ALIGNMENT}, but {name} is {width}; use precision=bf16")


def check_fp8_kernels(
    backbone: BackboneConfig, products: Products, device: torch.device, compiled: bool
) -> None:
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        plain = Block(backbone).bfloat16()
        x, upstream = torch.randn(2, BOUNDS[-1], backbone.width, dtype=torch.bfloat16)
        rotation = rotation_at(torch.arange(BOUNDS[-1]), backbone)
        context = PackedContext(rotation, torch.tensor(BOUNDS, dtype=torch.int32), backbone.context)
    fp8 = copy.deepcopy(plain)
    make_resident(fp8, products)
    if compiled:
        compile_in_place(fp8)

    def results(block: Block) -> dict[str, Tensor | None]:
        gradients = {name: attach_main_grad(parameter) for name, parameter in block.named_parameters()}
        leaf = x.clone().requires_grad_()
        with prepared(block, backward=True):
            output = block(leaf, context)
            output.backward(upstream)
        matrices = {f"gradient of {name}": each for name, each in gradients.items() if each.ndim == 2}
        return {"output": output.detach(), "input gradient": leaf.grad, **matrices}

    try:
        fp8_results = results(fp8)
    except RuntimeError as failure:  # Such as a torch whose CPU product has no row-wise scales.
        raise UserError(f"FP8 cannot run here; use precision=bf16. {str(failure).splitlines()[0]}") from None
    for (name, expected), actual in zip(results(plain).items(), fp8_results.values(), strict=True):
        assert expected is not None and actual is not None
        error = float((actual.float() - expected.float()).norm() / expected.float().norm())
        if not error <= MAX_RELATIVE_ERROR:
            raise UserError(
                f"FP8 disagrees with bf16 here: a block's {name} is off by {error:.0%}; use precision=bf16"
            )
