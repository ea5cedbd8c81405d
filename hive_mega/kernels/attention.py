"""Causal attention over sequences packed end to end, each blind to the others."""

from collections.abc import Iterator
from inspect import signature
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from more_itertools import chunked
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

# Queries go in strips, each against the keys up to its own end, which skips most of the masked half.
STRIP = 128
TOGETHER = 512  # The most tokens of short sequences in one product; more would leave a CPU's cache.
# torch 2.11 takes grouped heads unasked.
GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


def takes_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Then the sequences' bounds belong on the GPU. Otherwise the host reads them."""
    return device.type == "cuda" and dtype == torch.bfloat16


def packed_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int) -> Tensor:
    """q, k, v: (tokens, heads, head_dim). Sequence i is bounds[i]:bounds[i + 1], at most `longest` long."""
    group = q.shape[1] // k.shape[1]
    if takes_flash(q.device, q.dtype):
        # Kept for the backward pass as a view, v would keep the unrotated q and k too.
        v = v.contiguous() if v.requires_grad else v
        options = GROUPED if group > 1 else {}
        output = varlen_attn(q, k, v, bounds, bounds, longest, longest, window_size=(-1, 0), **options)
        assert isinstance(output, Tensor)
        return output
    if group > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    return _strip_attention(q, k, v, bounds)


class _Strip(NamedTuple):
    """The same queries of `sequences` neighbours of one length. Short samples would be slow one by one."""

    rows: slice
    sequences: int
    first: int
    last: int

    def queries(self, x: Tensor) -> Tensor:
        """(tokens, heads, head_dim) -> a view of (sequences, heads, queries, head_dim)"""
        return self.keys(x)[:, :, self.first :]

    def keys(self, x: Tensor) -> Tensor:
        return x[self.rows].unflatten(0, (self.sequences, -1))[:, : self.last].transpose(1, 2)

    def packed_queries(self, x: Tensor) -> Tensor:
        """Contiguous, or the product would make a slower, transposing copy."""
        return self.queries(x).contiguous().flatten(0, 1)

    def packed_keys(self, x: Tensor) -> Tensor:
        """Padded to whole vectors: softmax is twice as slow on a ragged end."""
        return F.pad(self.keys(x), (0, 0, 0, -self.last % 32)).contiguous().flatten(0, 1)

    def unpacked(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (self.sequences, -1))

    def weights(self, q: Tensor, k: Tensor) -> Tensor:
        future = q.new_full((q.shape[1], k.shape[1]), -torch.inf).triu_(self.first + 1)
        return torch.baddbmm(future, q, k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1)


def _strips(bounds: Tensor) -> Iterator[_Strip]:
    for length, group in groupby(pairwise(bounds.tolist()), key=lambda ends: ends[1] - ends[0]):
        for neighbours in chunked(group, max(1, TOGETHER // length)):
            rows = slice(neighbours[0][0], neighbours[-1][1])
            for first in range(0, length, STRIP):
                yield _Strip(rows, len(neighbours), first, min(first + STRIP, length))


@torch.library.custom_op("hive::strip_attention", mutates_args=())
def _strip_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
    """For where FlashAttention does not run. On a CPU it is several times faster than torch's own kernel."""
    output = q.new_empty(q.shape)
    for strip in _strips(bounds):
        weights = strip.weights(strip.packed_queries(q), strip.packed_keys(k))
        strip.queries(output).copy_(strip.unpacked(torch.bmm(weights, strip.packed_keys(v))))
    return output


@torch.library.custom_op("hive::strip_attention_backward", mutates_args=())
def _strip_attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
    scale = q.shape[-1] ** -0.5
    grad_q, grad_k, grad_v = grads = q.new_zeros((3, *q.shape))
    for strip in _strips(bounds):
        queries, keys, upstream = strip.packed_queries(q), strip.packed_keys(k), strip.packed_queries(grad)
        weights = strip.weights(queries, keys)
        grad_weights = torch.bmm(upstream, strip.packed_keys(v).mT)
        grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
        seen = slice(strip.last)
        strip.queries(grad_q).add_(strip.unpacked(torch.bmm(grad_scores, keys)), alpha=scale)
        strip.keys(grad_k).add_(strip.unpacked(torch.bmm(grad_scores.mT, queries)[:, seen]), alpha=scale)
        strip.keys(grad_v).add_(strip.unpacked(torch.bmm(weights.mT, upstream)[:, seen]))
    return grads


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_strip_attention_backward(grad, *ctx.saved_tensors), None


_strip_attention.register_fake(lambda q, k, v, bounds: q.new_empty(q.shape))
_strip_attention_backward.register_fake(lambda grad, q, k, v, bounds: q.new_empty((3, *q.shape)))
_strip_attention.register_autograd(_backward, setup_context=_save_inputs)
