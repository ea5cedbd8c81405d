"""The latest-m4 KV cache, and the attention contexts that write and read it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hive_mega.config import BackboneConfig
from hive_mega.kernels.decode import attend_history
from hive_mega.model.contexts import PackedContext


class KVCache:
    """Keys and values of `slots` tokens, for each block and, in the core, each iteration.

    Where a token left the loop early, its last entry for the same block stands in for the later
    iterations. Readers are pointed at that entry, so leaving copies nothing.
    """

    def __init__(self, config: BackboneConfig, slots: int, depth: int, like: Tensor) -> None:
        def stores(blocks: int, iterations: int) -> list[Tensor]:
            shape = (2, config.kv_heads, iterations * slots, config.head_dim)
            return [like.new_empty(shape) for _ in range(blocks)]

        self.prelude = stores(config.prelude_blocks, 1)
        self.core = stores(config.core_blocks, depth)
        self.coda = stores(config.coda_blocks, 1)
        self.depth, self._last_iteration = depth, torch.full((slots,), depth - 1, device=like.device)

    def entries(self, slots: Tensor, iteration: Tensor | int) -> Tensor:
        """Where in a block's store these tokens are, at this iteration or at one for each row."""
        return slots.add(self._last_iteration[slots].clamp_(max=iteration), alpha=len(self._last_iteration))

    def note_exits(self, slots: Tensor, depths: Tensor | int) -> None:
        self._last_iteration[slots] = depths - 1

    def forget_exits(self, slots: Tensor) -> None:
        self._last_iteration.index_fill_(0, slots, self.depth - 1)


def entry_bytes(config: BackboneConfig, dtype: torch.dtype) -> int:
    return 2 * config.kv_heads * config.head_dim * dtype.itemsize


def bytes_per_token(config: BackboneConfig, depth: int, dtype: torch.dtype) -> int:
    blocks = config.prelude_blocks + depth * config.core_blocks + config.coda_blocks
    return blocks * entry_bytes(config, dtype)


@dataclass(frozen=True)
class PromptContext:
    """Whole prompts, end to end. Tokens that several of them share pass the block only once."""

    packed: PackedContext
    distinct: Tensor  # Which of the prompts' tokens pass.
    spread: Tensor  # For each of the prompts' tokens, the one that passes for it.
    store: Tensor | None
    entries: Tensor | None

    @property
    def rotation(self) -> Tensor:
        return self.packed.rotation

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = q[self.spread], k[self.spread], v[self.spread]
        if self.store is not None and self.entries is not None:
            _write(self.store, self.entries, k, v)
        return self.packed.attend(q, k, v)[self.distinct]


@dataclass(frozen=True)
class StepContext:
    """Single tokens. All write before any reads, so several may be of one sequence."""

    rotation: Tensor
    store: Tensor
    entries: Tensor  # (tokens, history). A shorter history is padded with its newest entry.
    visible: Tensor  # False at that padding.

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _write(self.store, self.entries[:, -1], k, v)
        return attend_history(q, self.store, self.entries, self.visible)


def _write(store: Tensor, entries: Tensor, k: Tensor, v: Tensor) -> None:
    store.index_copy_(2, entries, torch.stack([k.transpose(0, 1), v.transpose(0, 1)]))
