"""Kernels for passing a few tokens, where nothing counts but the bytes that are read.

Under torch.compile, products are written as sums: these fuse with the look-ups and norms around them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hive_mega.kernels.linear import Products
from hive_mega.kernels.main_grad import Operand

# A core that reads from several places at once gets more of the memory's bandwidth.
STREAMS = 8
LEAST_STREAMED = 2**17  # Elements.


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
        # Each count takes a graph of its own, which only a large matrix repays. Packed products need none.
        has_few = matrix[0].numel() >= LEAST_STREAMED and type(self.many_rows) is Products
        for count in (1, 2, 4, STREAMS) if has_few else (1,):
            if torch.compiler.is_compiling() and len(rows) <= count:
                padded = rows.float() if count <= 2 else _padded(rows.float(), count)
                parts = matrix[0].chunk(STREAMS // count)
                # All the sums share one loop, which reads each weight once.
                sums = [torch.cat([(part * padded[row]).sum(-1) for part in parts]) for row in range(count)]
                return torch.stack(sums)[: len(rows)].to(rows.dtype)
        return self.many_rows.multiply(x, matrix[1:], forward)


@torch.library.custom_op("hive::padded", mutates_args=())
def _padded(rows: Tensor, count: int) -> Tensor:
    """An operator, or the compiler would make the rows anew for each weight."""
    return F.pad(rows, (0, 0, 0, count - len(rows)))


_padded.register_fake(lambda rows, count: rows.new_empty(count, rows.shape[1]))
