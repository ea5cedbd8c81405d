"""How blocks are compiled, for training and for inference."""

from typing import Any

import torch
from torch import nn


def compile_in_place(module: nn.Module, options: dict[str, Any] | None = None) -> None:
    """For any number of tokens."""
    # Past its limit torch.compile silently runs uncompiled; FP8 compiles one cast per weight shape.
    torch._dynamo.config.recompile_limit = 32
    module.compile(dynamic=True, options=options)
