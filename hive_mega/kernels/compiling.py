"""How blocks are compiled, for training and for inference."""

import socket
from typing import Any

import torch
import torch._functorch.config
import torch.fx.experimental._config
from torch import nn

from hive_mega.errors import UserError
from hive_mega.kernels.main_grad import main_grad

GPU_OPTIONS = {
    "triton.mix_order_reduction": False,  # It compiles anew when the token count passes its thresholds.
    # Scaling and casting make long expressions, which are still cheaper to repeat than to store and read.
    "realize_reads_threshold": 32,
    "realize_acc_reads_threshold": 64,
    "realize_opcount_threshold": 300,
    "force_pointwise_cat": True,
}
# A deferred weight gradient keeps some of a graph's temporaries past its end.
WITHOUT_REUSE = {"allow_buffer_reuse": False, "inplace_buffers": False}


def compile_in_place(module: nn.Module, options: dict[str, Any] | None = None) -> None:
    """For any number of tokens."""
    # Past its limit torch.compile silently runs uncompiled; FP8 compiles one cast per weight shape.
    torch._dynamo.config.recompile_limit = 32
    # Sizes that happen to be equal at first must not be taken for one.
    torch.fx.experimental._config.use_duck_shape = False
    options = dict(options or {})
    if any(parameter.is_cuda for parameter in module.parameters()):
        options |= GPU_OPTIONS
        # Or the backward pass would get a scaled copy of each product, rather than the product.
        torch._functorch.config.ban_recompute_used_far_apart = False
        torch._functorch.config.ban_recompute_long_fusible_chains = False
    if any(gradient.defers for gradient in map(main_grad, module.parameters()) if gradient):
        options |= WITHOUT_REUSE
    module.compile(dynamic=True, options=options)


def check_compiler(device: torch.device) -> None:
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(2, device=device))
    except torch._dynamo.exc.TorchDynamoException as error:
        cause = str(error).splitlines()[0][:200]
        raise UserError(
            f"compile=true cannot compile on {socket.gethostname()}: it needs a C and a C++ compiler "
            f"and Python.h on each node, or else use compile=false. {cause}"
        ) from None
