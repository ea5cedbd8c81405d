"""The language model of a Llama, Qwen2 or Qwen3 folder, or of a VLM that has one."""

import math
from collections.abc import Mapping
from typing import Any

from hive_mega.checkpoint.parents.reading import refuse_unused, require
from hive_mega.config import BackboneConfig
from hive_mega.config.model import RopeScaling
from hive_mega.errors import UserError
from hive_mega.model.retrofit import block_names, choose_blocks
from hive_mega.model.weights import WHOLE, LazyTensor, Weights, concatenated

# What transformers takes where config.json is silent. A VLM's leaves out all that has such a value.
LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
QWEN2 = LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
    "sliding_window": 4096,
}
LANGUAGE_MODELS: dict[str, Mapping[str, Any]] = {
    "llama": LLAMA,
    "qwen2": QWEN2,
    "qwen3": QWEN2 | {"head_dim": 128},
}
SUPPORTED = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
}
MOST_CONTEXT = 2**20
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
# A block's weights, each with those of the parent's layer that are its rows.
BLOCK = {
    "attn_norm.weight": ["input_layernorm.weight"],
    "attn.qkv.weight": [f"self_attn.{each}_proj.weight" for each in "qkv"],
    "attn.proj.weight": ["self_attn.o_proj.weight"],
    "mlp_norm.weight": ["post_attention_layernorm.weight"],
    "mlp.fc.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "mlp.proj.weight": ["mlp.down_proj.weight"],
}
BIASES = {
    "qkv": {"attn.qkv_bias": [f"self_attn.{each}_proj.bias" for each in "qkv"]},
    "attention": {"attn_bias": ["self_attn.o_proj.bias"]},
    "mlp": {"mlp.fc_bias": ["mlp.gate_proj.bias", "mlp.up_proj.bias"], "mlp_bias": ["mlp.down_proj.bias"]},
}


def text_settings(written: Mapping[str, Any], kind: str, prefix: str = "") -> BackboneConfig:
    """`kind` is the model_type. `prefix` is where `written` stands in config.json."""
    require({"model_type": kind}, {"model_type": tuple(LANGUAGE_MODELS)}, prefix)
    settings = {**LANGUAGE_MODELS[kind], **written}
    require(settings, SUPPORTED, prefix)
    _refuse_sliding_window(settings, prefix)
    rope = {**(settings.get("rope_parameters") or {})}
    if scaling := settings.get("rope_scaling"):  # Users add it by hand, and it replaces all but the base.
        rope = {key: value for key, value in rope.items() if key == "rope_theta"} | scaling
    biases = ["qkv"] if kind == "qwen2" else ["qkv", "attention"] if settings.get("attention_bias") else []
    return BackboneConfig(
        family="llama",
        width=settings["hidden_size"],
        heads=settings["num_attention_heads"],
        key_heads=settings.get("num_key_value_heads"),
        head_width=settings.get("head_dim"),
        mlp_width=settings["intermediate_size"],
        **choose_blocks(settings["num_hidden_layers"], {}),
        biases=[*biases, *(["mlp"] if kind == "llama" and settings.get("mlp_bias") else [])],
        qk_norm=kind == "qwen3",
        tied=bool(settings.get("tie_word_embeddings")),
        vocab_size=settings["vocab_size"],
        context=min(_context(settings, rope), MOST_CONTEXT),
        rope_base=rope.get("rope_theta", settings["rope_theta"]),
        rope_scaling=_rope_scaling(rope, settings["max_position_embeddings"], f"{prefix}rope_scaling."),
        norm_eps=settings["rms_norm_eps"],
    )


def is_tied(stored: Weights, is_declared: bool) -> bool:
    """transformers 4 and 5 look for a VLM's flag in different places, so a stored head has the last word."""
    embedding, head = _named(stored, EMBEDDING), _named(stored, HEAD)
    if not (is_declared and embedding and head):
        return is_declared
    return stored[head].read(WHOLE).equal(stored[embedding].read(WHOLE))


def text_weights(config: BackboneConfig, stored: Weights) -> tuple[Weights, Weights]:
    """The language model's weights under our names, and those of `stored` that lie outside it."""
    prefix = (_named(stored, EMBEDDING) or f"model.{EMBEDDING}").removesuffix(EMBEDDING)
    head, left = _named(stored, HEAD) or HEAD, dict(stored)

    def take(name: str) -> LazyTensor:
        if name not in left:
            raise UserError(f"its weights lack {name}; is their download complete?")
        return left.pop(name)

    weights = {
        "vocabulary.weight": take(prefix + EMBEDDING),
        "final_norm.weight": take(f"{prefix}norm.weight"),
    }
    if config.tied:
        left.pop(head, None)
    else:
        weights["head.weight"] = take(head)
    parts = BLOCK | {name: rows for place in config.biases for name, rows in BIASES[place].items()}
    for index, block in enumerate(block_names(config)):
        layer = f"{prefix}layers.{index}."
        weights |= {
            block + name: concatenated([take(layer + row) for row in rows]) for name, rows in parts.items()
        }
        if config.qk_norm:
            gains = [_as_row(take(f"{layer}self_attn.{each}_norm.weight")) for each in "qk"]
            weights[f"{block}qk_norm"] = concatenated(gains)
        left.pop(f"{layer}self_attn.rotary_emb.inv_freq", None)  # Old folders have it, and nothing reads it.
    refuse_unused(name for name in left if name.startswith(f"{prefix}layers."))
    return weights, left


def _named(stored: Weights, ending: str) -> str | None:
    """What comes before differs between families, and between releases of transformers."""
    return next((name for name in stored if name.endswith(ending)), None)


def _as_row(vector: LazyTensor) -> LazyTensor:
    return LazyTensor((1, *vector.shape), lambda rows: vector.read(WHOLE)[None][rows])


def _refuse_sliding_window(settings: Mapping[str, Any], prefix: str) -> None:
    for kind in settings.get("layer_types") or ():
        require({"layer_types": kind}, {"layer_types": "full_attention"}, prefix)
    if (
        settings.get("sliding_window")
        and settings.get("max_window_layers", 0) < settings["num_hidden_layers"]
    ):
        require(settings, {"use_sliding_window": False}, prefix)


def _context(settings: Mapping[str, Any], rope: Mapping[str, Any]) -> int:
    """Qwen's users add YaRN to config.json, and leave max_position_embeddings as it was."""
    stated = settings["max_position_embeddings"]
    if rope.get("rope_type", rope.get("type")) != "yarn":
        return stated
    return max(stated, int(rope["factor"] * (rope.get("original_max_position_embeddings") or stated)))


def _rope_scaling(rope: Mapping[str, Any], context: int, prefix: str) -> RopeScaling:
    kind = rope.get("rope_type", rope.get("type")) or "default"
    kinds = ("default", "dynamic", "linear", "llama3", "yarn")
    require({**rope, "rope_type": kind}, {"rope_type": kinds, "partial_rotary_factor": 1}, prefix)
    if kind in ("default", "dynamic"):  # The second differs only past the context, where nothing runs here.
        return RopeScaling()
    factor, first_context = rope["factor"], rope.get("original_max_position_embeddings") or context
    if kind == "linear":
        return RopeScaling(factor=factor)
    if kind == "llama3":
        turns = rope["low_freq_factor"], rope["high_freq_factor"]
        return RopeScaling(kind=kind, factor=factor, context=first_context, turns=turns)
    require(rope, {"truncate": True, "mscale": None, "mscale_all_dim": None}, prefix)
    turns = rope.get("beta_slow") or 1, rope.get("beta_fast") or 32
    gain = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    return RopeScaling(kind=kind, factor=factor, context=first_context, turns=turns, gain=gain)
