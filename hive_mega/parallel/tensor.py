"""Tensor parallelism, applied to the plain model from outside with Megatron-Core's mappings."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import ModelParallelConfig
from megatron.core.tensor_parallel import (
    VocabParallelEmbedding,
    copy_to_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
    vocab_parallel_cross_entropy,
)
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hive_mega.model.hive import HiveModel
from hive_mega.model.traits import Share, Split, Splittable
from hive_mega.model.vocabulary import Vocabulary
from hive_mega.parallel.shards import own_units


class Summed(nn.Module):
    """A module whose weights are shards: its inputs go to all ranks, and their outputs add up."""

    def __init__(self, inner: nn.Module, group: dist.ProcessGroup, copies_gradients: bool) -> None:
        super().__init__()
        self.inner = inner
        self.group = group
        self.copies_gradients = copies_gradients  # A backbone's products make their own anyway.

    def forward(self, *inputs: object, **named: object) -> Tensor:
        inputs, named = tree_map_only(Tensor, self._shared, (inputs, named))
        return reduce_from_tensor_model_parallel_region(self.inner(*inputs, **named).contiguous(), self.group)

    def _shared(self, x: Tensor) -> Tensor:
        x = copy_to_tensor_model_parallel_region(x, self.group)
        return _OwnGradient.apply(x) if self.copies_gradients and x.requires_grad else x


class _OwnGradient(torch.autograd.Function):
    """Megatron adds up in place, and so needs a gradient that is contiguous, and no other input's too."""

    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return gradient.clone(memory_format=torch.contiguous_format)


class _Pooled(torch.autograd.Function):
    """A sum over the ranks that each uses in its own way, so that the gradients add up too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _sum_of(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_of(gradient, ctx.group), None


def _sum_of(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class SplitVocabulary(VocabParallelEmbedding):
    def __init__(self, shard: Tensor, size: int, group: dist.ProcessGroup) -> None:
        rows, width = shard.shape
        config = ModelParallelConfig(use_cpu_initialization=True, perform_initialization=False)
        with torch.device("meta"):
            super().__init__(rows * group.size(), width, init_method=None, config=config, tp_group=group)
        self.weight = shard
        self.padding = torch.arange(self.vocab_start_index, self.vocab_end_index, device=shard.device) >= size

    def embed(self, ids: Tensor) -> Tensor:
        return self(ids)

    def logits(self, hidden: Tensor) -> Tensor:
        """Of this rank's tokens."""
        logits = F.linear(copy_to_tensor_model_parallel_region(hidden, self.tp_group), self.weight)
        return logits.float().masked_fill(self.padding, -torch.inf)

    def likeliest(self, hidden: Tensor) -> Tensor:
        own = self.logits(hidden)
        shards = [torch.empty_like(own) for _ in range(self.tp_group.size())]
        dist.all_gather(shards, own, self.tp_group)
        return torch.cat(shards, dim=-1).argmax(-1)

    def score(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits(hidden)
        best, local_choice = logits.detach().max(dim=-1)
        # The best logit anywhere, and the best of the ranks that chose the target.
        bests = torch.stack([best, best.where(local_choice + self.vocab_start_index == targets, -torch.inf)])
        dist.all_reduce(bests, dist.ReduceOp.MAX, self.tp_group)
        return vocab_parallel_cross_entropy(logits, targets, tp_group=self.tp_group), bests[0] == bests[1]


def split_model(model: HiveModel, splits: Mapping[str, Split], group: dist.ProcessGroup) -> None:
    """`splits` are the whole weights', by name. The parameters must already have their shards' shapes."""
    in_rule = set(model.rule.modules() if model.rule else ())
    for name, module in list(model.named_modules()):
        if isinstance(module, Vocabulary):
            model.set_submodule(name, SplitVocabulary(module.weight, model.config.backbone.vocab_rows, group))
        elif isinstance(module, Splittable):
            first = next(split for path, split in splits.items() if path.startswith(f"{name}."))
            units = own_units(first, group.rank(), group.size())
            module.share = Share(units.start, units.stop, group.size(), lambda x: _Pooled.apply(x, group))
            model.set_submodule(name, Summed(module, group, copies_gradients=module in in_rule))
