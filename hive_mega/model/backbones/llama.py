"""Llama's blocks, with Qwen's biases and norms, under an adapter that leaves them as they are at first."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hive_mega.config import BackboneConfig
from hive_mega.config.anatomy import BackboneCost
from hive_mega.kernels.linear import Projection
from hive_mega.model.backbones.base import Backbone
from hive_mega.model.backbones.layers import GatedMLP, biased, optional_bias
from hive_mega.model.backbones.rotary import rotate
from hive_mega.model.contexts import Context
from hive_mega.model.traits import ABSENT, Split, Splittable
from hive_mega.model.weights import truncated_normal


class GroupedAttention(Splittable):
    """Each group of query heads reads one key head, which a rank holds if it has the group's first head."""

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.config = config
        rows = (config.heads + 2 * config.kv_heads) * config.head_dim
        self.qkv = Projection(config.width, rows)
        self.qkv_bias = optional_bias(rows, "qkv" in config.biases)
        self.proj = Projection(config.heads * config.head_dim, config.width)

    def forward(self, x: Tensor, context: Context, qk_norm: Tensor | None) -> Tensor:
        config = self.config
        heads = biased(self.qkv(x), self.qkv_bias).unflatten(-1, (-1, config.head_dim))
        queries = self.share.stop - self.share.start if self.share else config.heads
        q, kv = heads[..., :queries, :], heads[..., queries:, :]
        k, v = self._for_own_heads(kv.unflatten(-2, (2, kv.shape[-2] // 2))).unbind(-3)
        if qk_norm is not None:
            q = F.rms_norm(q, [config.head_dim], qk_norm[0], config.norm_eps)
            k = F.rms_norm(k, [config.head_dim], qk_norm[1], config.norm_eps)
        q, k = rotate(q, context.rotation, apart=True), rotate(k, context.rotation, apart=True)
        return self.proj(context.attend(q, k, v).flatten(-2))

    def splits(self) -> dict[str, Split]:
        """By query heads."""
        config, rows = self.config, torch.arange(len(self.qkv.weight)).view(-1, self.config.head_dim)
        entries = torch.full((3, config.heads, config.head_dim), ABSENT)
        entries[0] = rows[: config.heads]
        entries[1:, :: config.heads // config.kv_heads] = rows[config.heads :].view(2, config.kv_heads, -1)
        splits = {"qkv.weight": Split(0, entries), "proj.weight": Split(1, entries[:1])}
        return splits | ({} if self.qkv_bias is None else {"qkv_bias": Split(0, entries)})

    def _for_own_heads(self, kv: Tensor) -> Tensor:
        """Where a group lies on two ranks, all pool their keys and values, and take one for each head."""
        share, kv_heads, group = self.share, self.config.kv_heads, self.config.heads // self.config.kv_heads
        if share is None or group == 1 or kv_heads % share.ranks == 0:
            return kv
        before = -(-share.start // group)
        pooled = share.pool(F.pad(kv, (0, 0, before, kv_heads - before - kv.shape[-2])))
        return pooled.repeat_interleave(group, dim=-2)[..., share.start : share.stop, :].contiguous()


class Block(nn.Module):
    """It holds what all ranks of a split attention or MLP have in common."""

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.attn, self.mlp = GroupedAttention(config), GatedMLP(config)
        self.attn_norm, self.mlp_norm = (nn.RMSNorm(config.width, config.norm_eps) for _ in range(2))
        self.qk_norm = nn.Parameter(torch.ones(2, config.head_dim)) if config.qk_norm else None
        self.attn_bias = optional_bias(config.width, "attention" in config.biases)
        self.mlp_bias = optional_bias(config.width, "mlp" in config.biases)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + biased(self.attn(self.attn_norm(x), context, self.qk_norm), self.attn_bias)
        return x + biased(self.mlp(self.mlp_norm(x)), self.mlp_bias)


class Feedback(nn.Module):
    """The state's way into the core. It is normed, since one token's can be 100 times the others'."""

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(config.width, config.norm_eps, elementwise_affine=False)
        self.proj = Projection(config.width, config.width)

    def forward(self, state: Tensor) -> Tensor:
        return self.proj(self.norm(state))


class Llama(Backbone):
    """The core's input is e + W norm(s). With W zero, as it starts, and no cue, this is a plain Llama."""

    norms_state = False
    starts_unlooped = True
    embedding_scale = 1.0
    state_std = 0.0

    def block(self) -> nn.Module:
        return Block(self.config)

    def adapter(self) -> tuple[nn.Module, nn.Module]:
        """e passes no matrix, which in FP8 would round all that the prelude has made."""
        return Feedback(self.config), nn.Identity()

    @property
    def cost(self) -> BackboneCost:
        config, width = self.config, self.config.width
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        block = width * (2 * queries + 2 * keys + 3 * config.mlp_width)
        return BackboneCost(
            block, width**2, 0, queries, keys, norms=2 + config.qk_norm * (queries + keys) / width
        )

    def draw_weight(
        self, name: str, shape: tuple[int, ...], mean_depth: float, generator: torch.Generator
    ) -> Tensor:
        if "norm" in name or name.endswith("bias") or name.startswith("adapter"):
            return torch.full(shape, float("norm" in name))
        std = self._weight_std / ((2 * self.config.blocks) ** 0.5 if name.endswith("proj.weight") else 1)
        return truncated_normal(shape, std, generator.device, generator)
