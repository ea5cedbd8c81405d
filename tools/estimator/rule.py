"""The one rule that prices every kernel, launch and collective, ours and the baselines' alike.

It was fixed on published runs (`tools/benchmark.py calibrate`), so it changes only for a mistake that can be
shown. docs/estimate.md gives the source of each published figure. The others are assumptions.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

# Published peaks.
BF16_FLOP_PER_S = 765e12
FP8_FLOP_PER_S = 1297e12  # With one scale per tensor.
FP8_BY_ROWS_FLOP_PER_S = 1112e12
FP32_FLOP_PER_S = 67e12
FLASH_2_FLOP_PER_S = 0.35 * 989e12
MEMORY_BYTES_PER_S = 3.35e12
NVLINK_BYTES_PER_S = 450e9
NETWORK_BYTES_PER_S = 50e9
SMS, GPUS_PER_NODE = 132, 8

# What a whole step keeps of them.
PRODUCT_SHARE = 0.95
EXACT_ACCUMULATION_SHARE = 0.92  # Of an FP8 product without fast accumulation.
MEMORY_SHARE = 0.88
EAGER_SHARE = 0.8  # Of that, in ATen's general kernels.
NVLINK_SHARE, NETWORK_SHARE = 0.8, 0.9
CUDNN_OVER_FLASH_2 = 1.5
# NCCL takes a tenth of the SMs, and a persistent product that misses them takes up to twice as long.
PACE_BESIDE_COLLECTIVE = 0.75

TILES = {
    (128, 256): 1.0,
    (256, 128): 1.0,
    (128, 192): 0.98,
    (192, 128): 0.98,
    (128, 128): 0.93,
    (64, 128): 0.75,
}
TILE_OVERHEAD = 128  # Filling a tile's pipeline and writing it out, in steps of the summed dimension.
PEAK_SHAPE = (8192, 8192, 8192)  # A shape at which the peaks are taken to hold.
ATTENTION_OVERHEAD = 192  # Per query, in keys: the diagonal block's masked half, the start and the end.
FULL_WIDTH_BYTES = 8  # Narrower loads and stores do not fill the memory's bandwidth,
FULL_THREADS = SMS * 256  # and nor do fewer threads.

LAUNCH_SECONDS = 4e-6  # Of the host, in the driver.
LIBRARY_CALL_SECONDS = 10e-6  # The same for cuBLAS and NCCL.
KERNEL_GAP_SECONDS = 2e-6
LAUNCH_QUEUE = 1024  # How far the host can run ahead.
COLLECTIVE_SECONDS, HOP_SECONDS = 15e-6, 1.5e-6
HOST_LINK_BYTES_PER_S = 50e9


class Price(NamedTuple):
    kind: str
    seconds: float


def memory_seconds(moved_bytes: float) -> float:
    return moved_bytes / (MEMORY_BYTES_PER_S * MEMORY_SHARE)


def eager_kernel(moved_bytes: float) -> Price:
    return Price("eager_kernels", memory_seconds(moved_bytes) / EAGER_SHARE)


def triton_kernel(moved_bytes: float, access_bytes: Sequence[int], threads: int) -> Price:
    """`access_bytes` has the width of each load and store in its PTX."""
    slowdown = sum(each * max(1, FULL_WIDTH_BYTES / each) ** 0.5 for each in access_bytes) / sum(access_bytes)
    return Price("fused_kernels", memory_seconds(moved_bytes) * slowdown * max(1, FULL_THREADS / threads))


def product(shape: tuple[int, int, int], element_bytes: int, moved_bytes: float, share: float = 1) -> Price:
    """Of (rows, summed) by (summed, columns). `share` is what an FP8 product's options leave of the peak."""
    kind, peak = {1: ("fp8", FP8_FLOP_PER_S), 2: ("bf16", BF16_FLOP_PER_S)}.get(
        element_bytes, ("fp32", FP32_FLOP_PER_S)
    )
    rate = peak * share * PRODUCT_SHARE * min(1, _tiling_share(*shape) / _tiling_share(*PEAK_SHAPE))
    return Price(f"{kind}_products", max(2 * math.prod(shape) / rate, memory_seconds(moved_bytes)))


def fp8_share(by_rows: bool, fast_accumulation: bool) -> float:
    scaling = FP8_BY_ROWS_FLOP_PER_S / FP8_FLOP_PER_S if by_rows else 1
    return scaling * (1 if fast_accumulation else EXACT_ACCUMULATION_SHARE)


def _tiling_share(rows: int, summed: int, columns: int) -> float:
    """The SMs work through the result's tiles in waves, of which the last is partly empty."""

    def share(height: int, width: int) -> float:
        waves = math.ceil(math.ceil(rows / height) * math.ceil(columns / width) / SMS)
        return rows * columns / (waves * SMS * height * width)

    return max(rate * share(*tile) for tile, rate in TILES.items()) * summed / (summed + TILE_OVERHEAD)


def attention(lengths: Sequence[int], width: int, causal: bool, backward: bool, cudnn: bool) -> Price:
    pairs = sum(length * (length / (1 + causal) + ATTENTION_OVERHEAD) for length in lengths)
    flop = 4 * width * pairs * (2.5 if backward else 1)
    return Price("attention", flop / (FLASH_2_FLOP_PER_S * (CUDNN_OVER_FLASH_2 if cudnn else 1)))


def collective_seconds(whole_bytes: int, ranks: int, both_ways: bool) -> float:
    """A ring over whole nodes, which enters each through all of its GPUs' network links."""
    rate = NVLINK_BYTES_PER_S * NVLINK_SHARE
    if ranks > GPUS_PER_NODE:
        rate = min(rate, GPUS_PER_NODE * NETWORK_BYTES_PER_S * NETWORK_SHARE)
    return (1 + both_ways) * whole_bytes * (ranks - 1) / ranks / rate


def exchange_seconds(moved_bytes: int, ranks: int) -> float:
    """An all-to-all, from what a rank sends or receives, whichever is more.

    It lasts as long as for a rank with as much to move, whose peers are all on other nodes.
    """
    is_one_node = ranks <= GPUS_PER_NODE
    rate = NVLINK_BYTES_PER_S * NVLINK_SHARE if is_one_node else NETWORK_BYTES_PER_S * NETWORK_SHARE
    return moved_bytes / rate + collective_latency(ranks, both_ways=False)


def collective_latency(ranks: int, both_ways: bool) -> float:
    """A small all-reduce goes up and down a tree."""
    return COLLECTIVE_SECONDS + HOP_SECONDS * (
        min(2 * (ranks - 1), 4 * math.log2(ranks)) if both_ways else ranks - 1
    )
