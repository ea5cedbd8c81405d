"""How fast this device multiplies large matrices: the ceiling that training is measured against."""

from collections.abc import Callable

import torch
from torch.utils.benchmark import Timer

from hive_mega.kernels.fp8 import FP8, unscaled_product
from hive_mega.kernels.linear import PackedProducts

GPU_SIZE, CPU_SIZES = 8192, (256, 512, 1024, 2048)


def matrix_flop_per_s(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """The best of the ways to lay out the operands, each sustained for its share of `seconds`."""
    size = GPU_SIZE
    if device.type == "cpu":  # Without instructions for the type, one large product would take minutes.
        slowest = min(_rates(device, dtype, CPU_SIZES[0], seconds / 20))
        size = max((each for each in CPU_SIZES if 2 * each**3 < slowest * seconds), default=CPU_SIZES[0])
    return max(_rates(device, dtype, size, seconds))


def _rates(device: torch.device, dtype: torch.dtype, size: int, seconds: float) -> list[float]:
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    ways: list[Callable[[], object]] = [lambda: a @ b, lambda: a @ b.T]
    if dtype == FP8:
        ways = [lambda: unscaled_product(a, b, fast_accumulation=True)]
    elif PackedProducts.suit(device, dtype):
        packed = PackedProducts().prepare(b)
        ways.append(lambda: PackedProducts().multiply((a,), packed, forward=True))
    timers = (Timer("way()", globals={"way": way}, num_threads=torch.get_num_threads()) for way in ways)
    return [2 * size**3 / timer.blocked_autorange(min_run_time=seconds / len(ways)).mean for timer in timers]
