"""How fast this device multiplies large matrices: the ceiling that training is measured against."""

import torch
from torch.utils.benchmark import Timer


def matrix_flop_per_s(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """The better of two operand layouts, each sustained for half of `seconds`."""
    size = 8192 if device.type == "cuda" else 2048
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    timers = (
        Timer("a @ b", globals={"a": a, "b": each}, num_threads=torch.get_num_threads()) for each in (b, b.T)
    )
    return 2 * size**3 / min(timer.blocked_autorange(min_run_time=seconds / 2).median for timer in timers)
