"""The few places where Python code must be told that its GPU is null. Each applies on a module's import."""

import ctypes
import os
from typing import Any

from wrapt import register_post_import_hook

ALONE = "NULL_GPU_ALONE"  # Set in a rank whose peers do not exist.


def adapt_on_import() -> None:
    register_post_import_hook(_without_cudnn, "torch")
    register_post_import_hook(_with_sizes_of_splits, "torch.distributed.distributed_c10d")
    register_post_import_hook(_without_tuning, "torch._inductor.config")
    register_post_import_hook(_without_zero3_self_check, "deepspeed.runtime.zero.utils")
    if ALONE in os.environ:
        register_post_import_hook("null_gpu.absent_ranks:connect_alone", "torch")
        register_post_import_hook("null_gpu.absent_ranks:watch_alone", "hive_mega.cluster.watchdog")


def _without_cudnn(torch: Any) -> None:
    """The driver has none. Dense attention takes FlashAttention, and a convolution ATen's own kernels."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def _with_sizes_of_splits(c10d: Any) -> None:
    """The driver hears nothing from the other ranks, so it is told how many a new communicator has."""
    make_group = c10d._new_process_group_helper

    def telling(ranks: int, *arguments: Any, **options: Any) -> Any:
        ctypes.c_long.in_dll(ctypes.CDLL(None), "null_gpu_split_ranks").value = ranks
        return make_group(ranks, *arguments, **options)

    c10d._new_process_group_helper = telling


def _without_tuning(config: Any) -> None:
    """All of a kernel's variants take no time, so compiling them would be in vain."""
    config.triton.autotune_pointwise = False


def _without_zero3_self_check(utils: Any) -> None:
    """It compares lists that it has passed through the GPU."""
    utils.assert_ints_same_as_other_ranks = lambda *arguments, **options: None
