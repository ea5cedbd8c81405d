"""The loop around a Qwen3 with all biases, made of transformers' own layers."""

import torch
import torch.nn.functional as F
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding

from tests.support.plain_hive import PlainHive

# Three groups of two heads: on 2 ranks the middle one is cut, and on 4 one rank has no key head.
SHAPE = {
    "model.backbone.family": "llama",
    "model.backbone.heads": 6,
    "model.backbone.key_heads": 3,
    "model.backbone.head_width": 16,
    "model.backbone.core_blocks": 2,
    "model.backbone.biases": "[qkv,attention,mlp]",
    "model.backbone.qk_norm": True,
    "model.backbone.tied": False,
    "train.adapter_lr_factor": 3,
}


class PlainLlama(PlainHive):
    def __init__(self, config, weights):
        super().__init__(config, weights)
        shape = config.backbone
        theirs = Qwen3Config(
            hidden_size=shape.width,
            intermediate_size=shape.mlp_width,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.key_heads,
            head_dim=shape.head_width,
            rope_theta=shape.rope_base,
            attention_bias=True,
            attn_implementation="sdpa",
        )
        self.layer, self.rotary = Qwen3DecoderLayer(theirs, 0), Qwen3RotaryEmbedding(theirs)
        for linear in (self.layer.mlp.gate_proj, self.layer.mlp.up_proj, self.layer.mlp.down_proj):
            linear.bias = torch.nn.Parameter(torch.zeros(linear.out_features))

    def summed_loss(self, sample, depth, state):
        return super().summed_loss(sample, depth, torch.zeros_like(state))

    def embed(self, ids):
        return self.weights["vocabulary.weight"][ids]

    def adapt(self, state, cued):
        return (
            cued + F.rms_norm(state, state.shape[1:], eps=1e-6) @ self.weights["adapter_state.proj.weight"].T
        )

    def logits(self, state):
        hidden = self.norm("final_norm", self.blocks("coda", self.config.backbone.coda_blocks, state))
        return (
            hidden @ self.weights["head.weight" if "head.weight" in self.weights else "vocabulary.weight"].T
        )

    def blocks(self, part, count, x):
        rotation = self.rotary(x, torch.arange(len(x))[None])
        for index in range(count):
            weights = self._of_layer(f"{part}.{index}.")
            x = torch.func.functional_call(self.layer, weights, x[None], {"position_embeddings": rotation})[0]
        return x

    def _of_layer(self, prefix):
        shape = self.config.backbone
        w = {name.removeprefix(prefix): each for name, each in self.weights.items()}
        sizes = [heads * shape.head_width for heads in (shape.heads, shape.key_heads, shape.key_heads)]
        parts = {
            "input_layernorm.weight": w["attn_norm.weight"],
            "post_attention_layernorm.weight": w["mlp_norm.weight"],
            "self_attn.{}_proj.weight": ("qkv", w["attn.qkv.weight"].split(sizes)),
            "self_attn.{}_proj.bias": ("qkv", w["attn.qkv_bias"].split(sizes)),
            "self_attn.{}_norm.weight": ("qk", w["qk_norm"]),
            "self_attn.o_proj.weight": w["attn.proj.weight"],
            "self_attn.o_proj.bias": w["attn_bias"],
            "mlp.{}_proj.weight": (("gate", "up"), w["mlp.fc.weight"].chunk(2)),
            "mlp.{}_proj.bias": (("gate", "up"), w["mlp.fc_bias"].chunk(2)),
            "mlp.down_proj.weight": w["mlp.proj.weight"],
            "mlp.down_proj.bias": w["mlp_bias"],
        }
        return {
            name.format(word): each
            for name, value in parts.items()
            for word, each in (zip(*value, strict=True) if "{}" in name else [("", value)])
        }
