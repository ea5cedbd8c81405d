"""Checks the estimate's rule on torchao's published runs of Llama-3 8B on 8 H100s. It needs no GPU."""

import argparse
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from estimator.timeline import replay
from estimator.trace import trace
from null_gpu.environment import lone_ranks

GPUS, TOKENS = 8, 8192
BLOCKS, WIDTH, MLP_WIDTH, HEADS, KEY_HEADS, VOCABULARY = 32, 4096, 14336, 32, 8, 128256
HEAD_DIM = WIDTH // HEADS
PUBLISHED_TOKENS_PER_S = {"bf16": 6150, "tensorwise": 7689.5, "rowwise": 6768}
BEST_PUBLISHED_TFLOPS = 744  # Megatron-Bridge's, in FP8.


class LlamaBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (
            nn.Linear(WIDTH, heads * HEAD_DIM, bias=False) for heads in (HEADS, KEY_HEADS, KEY_HEADS, HEADS)
        )
        self.gate, self.up = (nn.Linear(WIDTH, MLP_WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(MLP_WIDTH, WIDTH, bias=False)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:  # In complex numbers, as the published runs did it.
            pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * rotation).flatten(-2).to(heads.dtype)

        normed = self.attention_norm(x)
        q, k, v = (layer(normed).unflatten(-1, (-1, HEAD_DIM)) for layer in (self.q, self.k, self.v))
        q, k = rotated(q), rotated(k)
        k, v = (each.repeat_interleave(HEADS // KEY_HEADS, dim=2) for each in (k, v))
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(LlamaBlock() for _ in range(BLOCKS))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids: Tensor, rotation: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, rotation)
        return self.head(self.norm(x))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none: the runs are the published ones."""


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    with lone_ranks(GPUS, at_once=2) as pool:
        steps = dict(zip(PUBLISHED_TOKENS_PER_S, pool.map(_price_step, PUBLISHED_TOKENS_PER_S), strict=True))
        at_best = pool.submit(_price_step, "tensorwise", as_published=False).result()
    rates = {name: TOKENS / sum(seconds.values()) for name, seconds in steps.items()}
    figures: dict[str, Any] = {
        name: {
            "tokens_per_s": rates[name],
            "published_tokens_per_s": published,
            "over_bf16": rates[name] / rates["bf16"],
            "published_over_bf16": published / PUBLISHED_TOKENS_PER_S["bf16"],
            "seconds": steps[name],
        }
        for name, published in PUBLISHED_TOKENS_PER_S.items()
    }
    # Gradient accumulation hides the collectives and the update, and what is left bounds a trainer's speed.
    arithmetic = sum(at_best[kind] for kind in ("fp8_products", "bf16_products", "attention"))
    matrices = BLOCKS * WIDTH * (2 * (HEADS + KEY_HEADS) * HEAD_DIM + 3 * MLP_WIDTH) + WIDTH * VOCABULARY
    teraflop = 6 * TOKENS * (matrices + BLOCKS * WIDTH * TOKENS) / 1e12
    return figures | {
        "without_recomputation": {
            "tflops": teraflop / sum(at_best.values()),
            "tflops_of_products_and_attention": teraflop / arithmetic,
            "best_published_tflops": BEST_PUBLISHED_TFLOPS,
        }
    }


def _price_step(recipe: str, as_published: bool = True) -> dict[str, float]:
    """As published: FSDP2, compiled blocks, recomputation by operator, and torch 2.7's FlashAttention 2."""
    from torchao import float8

    dist.init_process_group("nccl", rank=0, world_size=GPUS)
    with torch.device("meta"):
        model = Llama()
    if recipe != "bf16":
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
        config = config if recipe == "tensorwise" else float8.Float8LinearConfig.from_recipe_name(recipe)
        float8.convert_to_float8_training(model.blocks, config=config)
    shard: Any = partial(
        fully_shard, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    )
    for index, block in enumerate(model.blocks):
        kept = checkpoint_wrapper(block, context_fn=_keep_every_other_product) if as_published else block
        model.blocks[index] = shard(torch.compile(kept, fullgraph=True))
    shard(model).to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.zeros(1, TOKENS, dtype=torch.long, device="cuda")
    rotation = torch.ones(TOKENS, 1, HEAD_DIM // 2, dtype=torch.complex64, device="cuda")
    loss = torch.compile(lambda logits: F.cross_entropy(logits[0].float(), ids[0]))

    def step() -> None:
        optimizer.zero_grad()
        loss(model(ids, rotation)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        if recipe == "tensorwise":
            float8.precompute_float8_dynamic_scale_for_fsdp(model)

    step()
    step()
    seconds = replay(trace(step, cudnn=not as_published))
    dist.destroy_process_group()
    return seconds


def _keep_every_other_product() -> Any:
    aten, products = torch.ops.aten, {False: count(), True: count()}
    kept = aten._scaled_dot_product_flash_attention.default, aten.max.default

    def policy(context: Any, operation: Any, *arguments: Any, **options: Any) -> CheckpointPolicy:
        keep = (
            next(products[context.is_recompute]) % 2 == 0
            if operation == aten.mm.default
            else operation in kept
        )
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
