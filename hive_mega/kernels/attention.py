"""Causal attention over sequences packed end to end, each blind to the others."""

from collections.abc import Iterator
from functools import lru_cache
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

# Queries go in strips, each against the keys up to its own end, which skips most of the masked half.
STRIP = 128
TOGETHER = 512  # The most tokens of short sequences in one product; more would leave a CPU's cache.
MOST_PADDING = 32  # Tokens for each sequence that joins such a product.
VECTOR = 16  # Keys are padded to a multiple: softmax is twice as slow on a ragged end.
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


class _Group(NamedTuple):
    """Neighbouring sequences, padded to one length. Short samples would be slow one by one.

    The padding comes after a sequence's tokens, so none of them sees it.
    """

    rows: slice
    sequences: int
    length: int
    places: Tensor | None  # Of the tokens among the padding, if there is any.

    def spread(self, x: Tensor) -> Tensor:
        """(tokens, heads, head_dim) -> (sequences x heads, length, head_dim), contiguous for the products."""
        x = x[self.rows]
        if self.places is not None:
            x = x.new_zeros(self.sequences * self.length, *x.shape[1:]).index_copy_(0, self.places, x)
        return x.unflatten(0, (self.sequences, -1)).transpose(1, 2).contiguous().flatten(0, 1)

    def spread_keys(self, x: Tensor) -> Tensor:
        return F.pad(self.spread(x), (0, 0, 0, -self.length % VECTOR))

    def collect(self, x: Tensor, target: Tensor) -> None:
        x = x[:, : self.length].unflatten(0, (self.sequences, -1)).transpose(1, 2)
        if self.places is None:
            target[self.rows].view(x.shape).copy_(x)
        else:
            torch.index_select(x.flatten(0, 1), 0, self.places, out=target[self.rows])

    def strips(self) -> Iterator[tuple[slice, slice]]:
        """Some queries, and the keys that they need."""
        for first in range(0, self.length, STRIP):
            last = min(first + STRIP, self.length)
            yield slice(first, last), slice(last + -last % VECTOR)


def _weights(q: Tensor, k: Tensor, first: int) -> Tensor:
    future = q.new_full((q.shape[1], k.shape[1]), -torch.inf).triu_(first + 1)
    return torch.baddbmm(future, q, k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1)


@lru_cache(maxsize=64)  # All blocks and iterations ask for the same.
def _groups(bounds: tuple[int, ...], device: torch.device) -> list[_Group]:
    neighbours: list[list[int]] = [[]]
    for length in np.diff(bounds).tolist():
        joined = [*neighbours[-1], length]
        padded = len(joined) * max(joined)
        if neighbours[-1] and (padded > TOGETHER or padded - sum(joined) > MOST_PADDING * len(joined)):
            neighbours.append([])
        neighbours[-1].append(length)
    groups, start = [], bounds[0]
    for lengths in filter(None, neighbours):
        is_real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        places = (
            None if is_real.all() else torch.from_numpy(np.flatnonzero(is_real)).to(device, non_blocking=True)
        )
        groups.append(_Group(slice(start, start := start + sum(lengths)), len(lengths), max(lengths), places))
    return groups


@torch.library.custom_op("hive::strip_attention", mutates_args=())
def _strip_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
    """For where FlashAttention does not run. On a CPU it is several times faster than torch's own kernel."""
    output = q.new_empty(q.shape)
    for group in _groups(tuple(bounds.tolist()), q.device):
        queries, keys, values = group.spread(q), group.spread_keys(k), group.spread_keys(v)
        strips = [
            torch.bmm(_weights(queries[:, own], keys[:, seen], own.start), values[:, seen])
            for own, seen in group.strips()
        ]
        group.collect(torch.cat(strips, dim=1), output)
    return output


@torch.library.custom_op("hive::strip_attention_backward", mutates_args=())
def _strip_attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
    scale, grads = q.shape[-1] ** -0.5, q.new_empty((3, *q.shape))
    for group in _groups(tuple(bounds.tolist()), q.device):
        queries, keys, values = group.spread(q), group.spread_keys(k), group.spread_keys(v)
        upstream, (grad_q, grad_k, grad_v) = group.spread(grad), keys.new_zeros((3, *keys.shape))
        for own, seen in group.strips():
            weights = _weights(queries[:, own], keys[:, seen], own.start)
            grad_weights = torch.bmm(upstream[:, own], values[:, seen].mT)
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_q[:, own].add_(torch.bmm(grad_scores, keys[:, seen]), alpha=scale)
            grad_k[:, seen].add_(torch.bmm(grad_scores.mT, queries[:, own]), alpha=scale)
            grad_v[:, seen].add_(torch.bmm(weights.mT, upstream[:, own]))
        for each, target in zip((grad_q, grad_k, grad_v), grads, strict=True):
            group.collect(each, target)
    return grads


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_strip_attention_backward(grad, *ctx.saved_tensors), None


_strip_attention.register_fake(lambda q, k, v, bounds: q.new_empty(q.shape))
_strip_attention_backward.register_fake(lambda grad, q, k, v, bounds: q.new_empty((3, *q.shape)))
_strip_attention.register_autograd(_backward, setup_context=_save_inputs)
