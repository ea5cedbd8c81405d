"""Huginn: blocks with four norms, a linear adapter over concat(s, e), and its checkpoints' names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hive_mega.config import PAPER_DEPTH, BackboneConfig, ModelConfig
from hive_mega.config.anatomy import BackboneCost
from hive_mega.errors import UserError
from hive_mega.kernels.linear import Projection
from hive_mega.model.backbones.base import Backbone
from hive_mega.model.backbones.layers import GatedMLP
from hive_mega.model.backbones.rotary import rotate
from hive_mega.model.contexts import Context
from hive_mega.model.traits import Split, Splittable
from hive_mega.model.weights import LazyTensor, Weights, renamed, truncated_normal

SETTINGS = {
    "width": "n_embd",
    "heads": "n_heads",
    "mlp_width": "intermediate_size",
    "prelude_blocks": "n_layers_in_prelude",
    "core_blocks": "n_layers_in_recurrent_block",
    "coda_blocks": "n_layers_in_coda",
    "vocab_size": "padded_vocab_size",
    "context": "block_size",
    "rope_base": "rope_base",
    "norm_eps": "norm_eps",
}
# Huginn's code has other variants, whose weights would load here and compute something else.
VARIANT = {"bias": False, "qk_bias": True, "tie_embeddings": True, "injection_type": "linear"}
PREFIXES = {
    "vocabulary.": "transformer.wte.",
    "prelude.": "transformer.prelude.",
    "core.": "transformer.core_block.",
    "coda.": "transformer.coda.",
    "final_norm.": "transformer.ln_f.",
}
ADAPTER, ADAPTER_HALVES = "transformer.adapter.weight", ("adapter_state.weight", "adapter_input.weight")


def pairs_apart(channels: Tensor) -> Tensor:
    """A head's channels, the last dimension, in the order that `rotate` calls apart."""
    return channels.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)


class Attention(Splittable):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.Wqkv = Projection(config.width, 3 * config.width)
        self.qk_bias = nn.Parameter(torch.zeros(2, 1, config.heads, config.head_dim))
        self.proj = Projection(config.width, config.width)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.Wqkv(x).unflatten(-1, (3, *self.qk_bias.shape[2:])).unbind(-3)
        bias = pairs_apart(self.qk_bias) if self.in_split_order else self.qk_bias
        q = rotate(q + bias[0], context.rotation, self.in_split_order)
        k = rotate(k + bias[1], context.rotation, self.in_split_order)
        return self.proj(context.attend(q, k, v).flatten(-2))

    def splits(self) -> dict[str, Split]:
        """By whole heads. Queries and keys get their pairs apart, which allows wide loads."""
        heads, head_dim = self.qk_bias.shape[2:]
        rows = torch.arange(3 * heads * head_dim).view(3, heads, head_dim)
        return {
            "Wqkv.weight": Split(0, torch.cat([pairs_apart(rows[:2]), rows[2:]])),
            "qk_bias": Split(2, torch.arange(heads).view(1, -1, 1)),
            "proj.weight": Split(1, rows[:1]),
        }


class Block(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.attn = Attention(config)
        self.mlp = GatedMLP(config)
        self.norm_1, self.norm_2, self.norm_3, self.norm_4 = (
            nn.RMSNorm(config.width, config.norm_eps) for _ in range(4)
        )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.norm_2(x + self.attn(self.norm_1(x), context))
        return self.norm_4(x + self.mlp(self.norm_3(x)))


class Huginn(Backbone):
    model_type = "huginn_raven"  # In the config.json of its own folders.
    norms_state = True
    starts_unlooped = False

    def block(self) -> nn.Module:
        return Block(self.config)

    def adapter(self) -> tuple[nn.Module, nn.Module]:
        width = self.config.width
        return Projection(width, width), Projection(width, width)

    def identity_adapter(self) -> Weights:
        """The sum of two unrelated inputs keeps about their size."""
        return dict.fromkeys(ADAPTER_HALVES, LazyTensor.of(0.7 * torch.eye(self.config.width)))

    @property
    def embedding_scale(self) -> float:
        return self.config.width**0.5

    @property
    def state_std(self) -> float:
        return self.embedding_scale * self._weight_std

    @property
    def cost(self) -> BackboneCost:
        width = self.config.width
        block = width * (4 * width + 3 * self.config.mlp_width)
        return BackboneCost(block, width**2, width**2, width, width, norms=4)

    def draw_weight(
        self, name: str, shape: tuple[int, ...], mean_depth: float, generator: torch.Generator
    ) -> Tensor:
        if "norm" in name or name.endswith("qk_bias"):
            return torch.full(shape, float("norm" in name))
        unrolled = self.config.prelude_blocks + self.config.coda_blocks + self.config.core_blocks * mean_depth
        std = self._weight_std / ((2 * unrolled) ** 0.5 if name.endswith("proj.weight") else 1)
        return truncated_normal(shape, std, generator.device, generator)

    @classmethod
    def read_settings(cls, settings: Mapping[str, Any]) -> ModelConfig:
        """From the config.json of one of its own folders."""
        for key, supported in VARIANT.items():
            if settings.get(key, supported) != supported:
                raise UserError(f"this Huginn has {key}={settings[key]}; only {supported} is supported")
        config = BackboneConfig(**{ours: settings[theirs] for ours, theirs in SETTINGS.items()})
        return ModelConfig(backbone=config, vision=None, depth=settings.get("mean_recurrence", PAPER_DEPTH))

    def read_weights(self, stored: Weights) -> Weights:
        """From the names in such a folder to ours."""
        weights = renamed(stored, {theirs: ours for ours, theirs in PREFIXES.items()})
        if ADAPTER in stored:
            weights |= {name: _half(stored[ADAPTER], index) for index, name in enumerate(ADAPTER_HALVES)}
        return weights

    def stored(self, weights: Weights, depth: int) -> tuple[dict[str, Any], Weights, Weights]:
        """The way back: settings, weights, and the fp32 table that its code keeps beside them."""
        config = self.config
        settings = {
            "model_type": self.model_type,
            "architectures": ["RavenForCausalLM"],
            **{theirs: getattr(config, ours) for ours, theirs in SETTINGS.items()},
            "vocab_size": config.vocab_size,
            "n_layers": config.blocks,
            **VARIANT,
            "mean_recurrence": depth,
        }
        adapter = LazyTensor(
            (config.width, 2 * config.width),
            lambda rows: torch.cat([weights[name].read(rows) for name in ADAPTER_HALVES], dim=1),
        )
        rotary = LazyTensor.of(self.rotation(torch.arange(config.context)).mT[None, :, None])
        return settings, renamed(weights, PREFIXES) | {ADAPTER: adapter}, {"freqs_cis": rotary}


def _half(matrix: LazyTensor, index: int) -> LazyTensor:
    shape = (matrix.shape[0], matrix.shape[1] // 2)
    return LazyTensor(shape, lambda rows: matrix.read(rows).chunk(2, dim=1)[index].contiguous())
