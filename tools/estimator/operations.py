"""What an ATen operation or a Triton kernel does, in the terms of the rule."""

import ctypes
import math
import os
import re
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from estimator import rule
from estimator.rule import Price

PRODUCTS = {
    "mm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "bmm": ("self", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "_scaled_mm": ("self", "mat2"),
}
OVERWRITE = {"copy_", "zero_", "fill_", "uniform_", "_foreach_zero_", "_foreach_copy_"}
# These touch only the rows that their other arguments name.
SPARSE_IN_FIRST_ARGUMENT = {
    "embedding",
    "index",
    "index_select",
    "index_add_",
    "index_put_",
    "nll_loss_forward",
}


def price_operation(operation: OpOverload, arguments: dict[str, Any], result: Any, cudnn: bool) -> Price:
    name = operation.overloadpacket.__name__
    moved = _moved_bytes(operation, arguments, result)
    if operands := PRODUCTS.get(name.removesuffix("_")):
        a, b = (arguments[each] for each in operands)
        share = 1.0
        if name == "_scaled_mm":
            share = rule.fp8_share(arguments["scale_a"].numel() > 1, arguments.get("use_fast_accum", False))
        return rule.product(
            (math.prod(a.shape[:-1]), b.shape[-2], b.shape[-1]), a.element_size(), moved, share
        )
    if "flash_attention" in name:
        return _price_attention(arguments, backward="backward" in name, cudnn=cudnn)
    if "convolution" in name:  # A patch embedding, which is a product.
        weight, output = arguments["weight"], arguments.get("grad_output", result)
        shape = output.numel() // len(weight), weight[0].numel(), len(weight)
        return rule.product(shape, weight.element_size(), moved)
    return rule.eager_kernel(moved)


def price_written_kernel(compiled: Any, arguments: Iterable[Any], threads: int) -> Price:
    """A hand-written one moves each of its tensors once; an fp32 total that it adds to, twice."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    adds = _loads_fp32_tiles(compiled.asm["ttir"]) and tensors[0].dtype == torch.float32
    return rule.triton_kernel(
        _bytes(tensors) + adds * _bytes(tensors[0]), _access_widths(compiled.asm["ptx"]), threads
    )


def price_inductor_kernel(kernel: Any, arguments: Iterable[Any], threads: int) -> Price:
    """A tensor counts once each way, and no further than the kernel's loops can reach."""
    named = dict(zip(kernel.triton_meta["signature"], arguments, strict=False))
    reach = math.prod(size for name, size in named.items() if name.endswith("numel"))
    moved = 0
    for name, tensor in named.items():
        if isinstance(tensor, Tensor):
            for accesses in _accesses(kernel.fn.src, name):
                moved += min(_elements(tensor), accesses * reach) * tensor.element_size()
    return rule.triton_kernel(moved, _access_widths(_cached_ptx(kernel.launchers[0].cache_hash)), threads)


def _price_attention(arguments: dict[str, Any], backward: bool, cudnn: bool) -> Price:
    query, causal = arguments["query"], arguments.get("is_causal", False)
    if query.ndim == 4:
        rows, heads, length, head_dim = query.shape
        return rule.attention([length] * rows, heads * head_dim, causal, backward, cudnn)
    # torch gives packed causal rows to FlashAttention on any GPU.
    bounds = arguments["cum_seq_q"]
    uploaded = (ctypes.c_int32 * len(bounds)).from_address(bounds.data_ptr())
    lengths = [end - start for start, end in pairwise(uploaded)]
    assert sum(lengths) == len(query), "the sequences' bounds did not come from the host"
    return rule.attention(lengths, math.prod(query.shape[1:]), causal, backward, cudnn=False)


def _moved_bytes(operation: OpOverload, arguments: dict[str, Any], result: Any) -> int:
    name, schema = operation.overloadpacket.__name__, operation._schema
    changed = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    written = [arguments.get(each) for each in changed] or result
    read = [value for key, value in arguments.items() if key != "out"]
    if name in SPARSE_IN_FIRST_ARGUMENT:
        return 3 * _bytes(read[1:]) if changed else 2 * _bytes(written)
    return _bytes(read[name in OVERWRITE :]) + _bytes(written)


def _bytes(values: Any) -> int:
    tensors = [each for each in tree_leaves(values) if isinstance(each, Tensor) and each.is_cuda]
    return sum(_elements(tensor) * tensor.element_size() for tensor in tensors)


def _elements(tensor: Tensor) -> int:
    """A broadcast dimension is stored once."""
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


@cache
def _accesses(source: str, pointer: str) -> tuple[int, ...]:
    """In how many places the kernel loads from it, and in how many it stores."""
    return tuple(
        len(re.findall(rf"tl\.(?:{way}|atomic_add)\({pointer}\b", source)) for way in ("load", "store")
    )


@cache
def _loads_fp32_tiles(triton_ir: str) -> bool:
    return bool(re.search(r"tt\.load .*tensor<\d+x\d+x!tt\.ptr<f32>>", triton_ir))


@cache
def _cached_ptx(cache_hash: str) -> str:
    [file] = Path(os.environ["TRITON_CACHE_DIR"], cache_hash).glob("*.ptx")
    return file.read_text(encoding="utf-8")


@cache
def _access_widths(ptx: str) -> list[int]:
    accesses = re.findall(r"\b(?:ld|st|atom)\.global\S*?(?:\.v(\d))?\.[a-z]+(\d+)\s", ptx)
    return [int(count or 1) * int(bits) // 8 for count, bits in accesses]
