"""Huginn's names for the backbone's settings and weights."""

from collections.abc import Mapping
from typing import Any

import torch

from hive_mega.config import BackboneConfig
from hive_mega.errors import UserError
from hive_mega.model.blocks import rotation_at
from hive_mega.model.weights import LazyTensor, Weights

MODEL_TYPE = "huginn_raven"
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
DEPTH = "mean_recurrence"
PREFIXES = {
    "vocabulary.": "transformer.wte.",
    "prelude.": "transformer.prelude.",
    "core.": "transformer.core_block.",
    "coda.": "transformer.coda.",
    "final_norm.": "transformer.ln_f.",
}
ADAPTER = "transformer.adapter.weight"
ROTARY_TABLE = "freqs_cis"
ADAPTER_HALVES = ("adapter_state.weight", "adapter_input.weight")
# Huginn's code has other variants, whose weights would load here and compute something else.
VARIANT = {"bias": False, "qk_bias": True, "tie_embeddings": True, "injection_type": "linear"}


def backbone_config(huginn: Mapping[str, Any]) -> BackboneConfig:
    for key, supported in VARIANT.items():
        if huginn.get(key, supported) != supported:
            raise UserError(f"this Huginn has {key}={huginn[key]}; only {supported} is supported")
    return BackboneConfig(**{ours: huginn[theirs] for ours, theirs in SETTINGS.items()})


def backbone_weights(huginn: Weights) -> dict[str, LazyTensor]:
    weights = {
        ours + name.removeprefix(theirs): tensor
        for name, tensor in huginn.items()
        for ours, theirs in PREFIXES.items()
        if name.startswith(theirs)
    }
    if ADAPTER in huginn:
        weights |= {name: _half(huginn[ADAPTER], index) for index, name in enumerate(ADAPTER_HALVES)}
    return weights


def huginn_settings(config: BackboneConfig) -> dict[str, Any]:
    """The inverse of `backbone_config`."""
    return {
        "model_type": MODEL_TYPE,
        "architectures": ["RavenForCausalLM"],
        **{theirs: getattr(config, ours) for ours, theirs in SETTINGS.items()},
        "vocab_size": config.vocab_size,
        "n_layers": config.prelude_blocks + config.core_blocks + config.coda_blocks,
        **VARIANT,
    }


def huginn_weights(weights: Weights, config: BackboneConfig) -> dict[str, LazyTensor]:
    """The inverse of `backbone_weights`, with the rotary table that Huginn's code keeps among its weights."""
    huginn = {
        theirs + name.removeprefix(ours): tensor
        for name, tensor in weights.items()
        for ours, theirs in PREFIXES.items()
        if name.startswith(ours)
    }
    huginn[ADAPTER] = LazyTensor(
        (config.width, 2 * config.width),
        lambda rows: torch.cat([weights[name].read(rows) for name in ADAPTER_HALVES], dim=1),
    )
    cos_and_sin = rotation_at(torch.arange(config.context), config).mT
    return huginn | {ROTARY_TABLE: LazyTensor.of(cos_and_sin[None, :, None])}


def _half(matrix: LazyTensor, index: int) -> LazyTensor:
    shape = (matrix.shape[0], matrix.shape[1] // 2)
    return LazyTensor(shape, lambda rows: matrix.read(rows).chunk(2, dim=1)[index].contiguous())
