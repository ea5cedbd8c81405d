"""Training as a textbook has it: one process, one sample at a time, torch's AdamW or a plain Muon."""

import math
import re

import torch

from hive_mega.model.lora import fresh_factors
from hive_mega.model.weights import WHOLE, truncated_normal
from hive_mega.planning.depths import draw_depths
from hive_mega.seeds import Stream, derive_seed
from tests.support.plain_hive import PlainHive
from tests.support.plain_muon import PlainMuon, rows_of_matrices
from tests.support.world import read_arrays

CPU = torch.device("cpu")
PARTS = {"all": "", "all_but_encoder": r"(?!vision\.encoder)", "connectors": r"vision\.(projector|mergers)"}
BLOCKS, BESIDE_LORA = r"(prelude|core|coda)\.", r"vision|adapter|rule"


def mean_loss(model, samples, depths, seed, step, device=CPU):
    total = 0
    for slot, (sample, depth) in enumerate(zip(samples, depths, strict=True)):
        generator = torch.Generator(device).manual_seed(derive_seed(seed, Stream.STATES, step, slot))
        shape = (len(sample.input_ids), model.config.backbone.width)
        state = truncated_normal(shape, math.sqrt(2 / 5), device, generator).cpu()
        total = total + model.summed_loss(sample, int(depth), state)
    return total / sum(int(sample.supervised.sum()) for sample in samples)


def plain_factors(weights, rank, seed):
    """For each matrix of a block. Only their first values are the product's."""
    shapes = {}
    for name, weight in weights.items():
        if re.match(BLOCKS, name) and name.endswith(".weight") and weight.ndim == 2:
            shapes[name.replace(".weight", ".lora.a")] = rank, weight.shape[1]
            shapes[name.replace(".weight", ".lora.b")] = weight.shape[0], rank
    return {name: each.read(WHOLE).requires_grad_() for name, each in fresh_factors(shapes, seed).items()}


def with_updates(weights, factors, train):
    """W + alpha / rank * B A, for autograd to differentiate."""
    return weights | {
        name: weights[name] + train.lora_alpha / train.lora_rank * factors[key[:-1] + "b"] @ a
        for key, a in factors.items()
        if (name := key.replace(".lora.a", ".weight")) in weights
    }


def train_plainly(world, config, kind=PlainHive):
    """Returns each step's loss and gradient norm, and the last weights."""
    model, corpus, train = kind(world.model_for(config), read_arrays(world.init)), world.corpus, config.train
    trained = {name: weight for name, weight in model.weights.items() if re.match(PARTS[train.parts], name)}
    leaves, lora = model.weights, {}
    if train.lora_rank:
        lora = plain_factors(leaves, train.lora_rank, config.run.seed)
        trained = {name: weight for name, weight in trained.items() if re.match(BESIDE_LORA, name)} | lora
    exempt = [
        name for name in trained if any(word in name for word in ("norm", "bias", "cls_token", "pos_embed"))
    ]
    factors = {"vision": train.vision_lr_factor, "adapter": train.adapter_lr_factor}
    groups = [
        {
            "params": [weight],
            "weight_decay": 0 if name in exempt else train.weight_decay,
            "lr": train.lr * next((factor for word, factor in factors.items() if word in name), 1),
            "rows": train.optimizer == "muon" and rows_of_matrices(name, weight, world.model.backbone),
        }
        for name, weight in trained.items()
    ]
    optimizers = [torch.optim.AdamW([each for each in groups if not each["rows"]], betas=(0.9, 0.95))]
    if matrices := [each for each in groups if each["rows"]]:
        optimizers.append(PlainMuon(matrices))
    # It follows one step of warm-up.
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(each, train.steps - 1) for each in optimizers]
    history = []
    for step in range(1, train.steps + 1):
        ids = corpus.order(config.run.seed).ids((step - 1) * train.global_batch, train.global_batch)
        depths = draw_depths(config, step, (step - 1) / train.steps)
        for weight in trained.values():
            weight.grad = torch.zeros_like(weight)
        model.weights = with_updates(leaves, lora, train)
        loss = mean_loss(model, [corpus[index] for index in ids], depths, config.run.seed, step)
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(trained.values(), train.clip).item()))
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            if step > 1:
                schedule.step()
    return history, {name: weight.detach() for name, weight in (leaves | lora).items()}
