"""Kernels for passing a few tokens, where nothing counts but the bytes that are read.

Under torch.compile, products are written as sums: these fuse with the look-ups and norms around them.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hive_mega.kernels.linear import Products
from hive_mega.kernels.main_grad import Operand

# A core that reads from several places at once gets more of the memory's bandwidth.
STREAMS = 8
LEAST_STREAMED = 2**17  # Elements. A smaller matrix takes less time than the call of a compiled function.
# A block runs for under a millisecond, so checks count, and on a CPU so does a fused multiply-add.
COMPILER_OPTIONS: dict[str, Any] = {
    "size_asserts": False,
    "assert_indirect_indexing": False,
    "cpp.enable_floating_point_contract_flag": "fast",
}


def attend_history(q: Tensor, store: Tensor, entries: Tensor, visible: Tensor) -> Tensor:
    """q: (sequences, heads, head_dim). store: (2, key heads, size, head_dim). Rest: (sequences, history)."""
    _, heads, size, head_dim = store.shape
    table, groups = store.view(-1, head_dim), q.unflatten(1, (heads, -1))
    key_rows = entries[:, None] + torch.arange(heads, device=q.device)[:, None] * size
    value_rows = key_rows + heads * size
    fused = torch.compiler.is_compiling()

    keys = F.embedding(key_rows, table)
    scores = (
        (keys[:, :, None] * groups[:, :, :, None].float()).sum(-1) if fused else (groups @ keys.mT).float()
    )
    weights = (scores * head_dim**-0.5).where(visible[:, None, None], -torch.inf).softmax(-1).to(q.dtype)
    if q.is_cpu:  # A weighted sum of rows, read where they lie.
        bags, shares = value_rows[:, :, None].expand_as(weights).flatten(0, 2), weights.flatten(0, 2)
        return F.embedding_bag(bags, table, per_sample_weights=shares, mode="sum").view_as(q)
    values = F.embedding(value_rows, table)
    if fused:
        return (values[:, :, None] * weights[..., None].float()).sum(-2).flatten(1, 2).to(q.dtype)
    return (weights @ values).flatten(1, 2)


class StreamedProducts(Products):
    """For compiled blocks on a CPU, whose libraries multiply a few rows slowly."""

    def __init__(self, many_rows: Products) -> None:
        self.many_rows = many_rows

    def prepare(self, matrix: Tensor) -> Operand:
        """Most published weights are bf16 values, which are then read in half the bytes, with no rounding."""
        narrow = matrix.bfloat16()
        return narrow if narrow.to(matrix.dtype).equal(matrix) else matrix, *self.many_rows.prepare(matrix)

    def multiply(self, x: Operand, matrix: Operand, forward: bool) -> Tensor:
        [rows] = x
        if torch.compiler.is_compiling() and len(rows) == 1:
            return _streamed(rows, matrix[0].chunk(STREAMS))
        if torch.compiler.is_compiling() and type(self.many_rows) is Products:
            return _product_of_any_rows(rows, *matrix)
        return self.many_rows.multiply(x, matrix[1:], forward)


def _streamed(rows: Tensor, parts: Sequence[Tensor] | Tensor) -> Tensor:
    """Compiled, all the sums share one loop, which reads each weight once."""
    sums = [torch.cat([(part * row).sum(-1) for part in parts]) for row in rows.float()]
    return torch.stack(sums).to(rows.dtype)


@torch.library.custom_op("hive::product_of_any_rows", mutates_args=())
def _product_of_any_rows(rows: Tensor, narrow: Tensor, matrix: Tensor) -> Tensor:
    """An operator of its own, so that one graph of a block serves any number of rows."""
    if (count := len(rows)) > STREAMS or len(matrix) % STREAMS or matrix.numel() < LEAST_STREAMED:
        return rows @ matrix.T
    padded = F.pad(rows, (0, 0, 0, (1 << (count - 1).bit_length()) - count))
    parts = narrow.detach().unflatten(0, (STREAMS // len(padded), -1))
    for each in (padded, parts):
        torch._dynamo.mark_static(each, 0)
    return _compiled_for_rows()(padded, parts)[:count]


_product_of_any_rows.register_fake(
    lambda rows, narrow, matrix: rows.new_empty(rows.shape[0], matrix.shape[0])
)


@cache
def _compiled_for_rows() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(_streamed, dynamic=True, options=COMPILER_OPTIONS)
