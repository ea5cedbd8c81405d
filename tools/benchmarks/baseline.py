"""The best that a user can assemble today: the plain model with compiled blocks, on stock DeepSpeed.

It runs the samples that hive-mega runs, with the same total of tokens times depth. They are grouped by
length over the whole run and padded, and all ranks share one depth per micro-batch, as Huginn trained.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import deepspeed
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hive_mega.config import FP8_ALIGNMENT, Config
from hive_mega.data.encoding.sample import Sample
from hive_mega.errors import UserError
from hive_mega.job.preparation import Job
from hive_mega.kernels.linear import Projection
from hive_mega.kernels.resident import storage_dtype
from hive_mega.model.hive import HiveModel
from hive_mega.parallel.topology import Topology
from hive_mega.parallel.zero import start_engine
from hive_mega.planning.depths import draw_depths
from hive_mega.train.fast_path import Recomputed


@dataclass(frozen=True)
class Baseline:
    zero_stage: int
    torchao_fp8: bool = False
    recompute: bool = False
    transformers: bool = False  # The parent's own model, in place of ours on DeepSpeed.


BASELINES = {f"zero{stage}": Baseline(stage) for stage in (1, 2, 3)}
FP8_BASELINES = {f"fp8_zero{stage}": Baseline(stage, torchao_fp8=True) for stage in (1, 2, 3)}


class Group(NamedTuple):
    """All ranks' samples of one micro-batch, longest first."""

    ids: np.ndarray
    depth: int


class PaddedBatch(NamedTuple):
    input_ids: Tensor
    tiles: Tensor
    image_rows: Tensor
    scored_rows: Tensor
    targets: Tensor


class WithLoss(nn.Module):
    def __init__(self, model: HiveModel, grad_window: int) -> None:
        super().__init__()
        self.model, self.grad_window = model, grad_window

    def forward(self, batch: PaddedBatch, depth: int, zero: Tensor) -> Tensor:
        """ZeRO-3 keeps a leaf module's weights until an input's gradient arrives, and `zero`'s comes last."""
        output = self.model(
            batch.input_ids, depth, None, batch.tiles, self.grad_window, batch.image_rows, batch.scored_rows
        )
        return F.cross_entropy(output.logits, batch.targets) + zero


class BaselineTrainer:
    def __init__(self, job: Job, baseline: Baseline, topology: Topology) -> None:
        self.job, self.topology = job, topology
        self.row_multiple = FP8_ALIGNMENT if baseline.torchao_fp8 else 1  # Cheaper than in each product.
        train, dtype = job.config.train, storage_dtype(job.config.precision)
        model = HiveModel.from_weights(
            job.model, job.initial_weights(topology.device), dtype, topology.device
        )
        for name, traits in model.traits().items():
            model.get_parameter(name).requires_grad_(traits.trains(train))
        _accelerate(model, baseline, job.config.compile)
        module = WithLoss(model, job.config.depth.grad_window)
        if baseline.zero_stage == 3:
            # Its hooks would break the blocks' graphs, and gather the core anew in every iteration.
            deepspeed.utils.set_z3_leaf_modules(module, [WithLoss])
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.engine = start_engine(
            module,
            torch.optim.AdamW(trained, train.lr, train.betas, weight_decay=train.weight_decay, fused=True),
            {
                "train_micro_batch_size_per_gpu": 1,
                "train_batch_size": train.global_batch,
                "bf16": {"enabled": dtype == torch.bfloat16},
                "gradient_clipping": train.clip,
                "zero_allow_untested_optimizer": True,
                "zero_optimization": {
                    "stage": baseline.zero_stage,
                    "overlap_comm": topology.device.type == "cuda",
                    "memory_efficient_linear": False,  # Its F.linear breaks compiled graphs.
                },
            },
        )

    def use_rows(self, rows: int) -> None:
        """Between two optimizer steps: the samples in a rank's micro-batch from now on."""
        self.engine.set_train_micro_batch_size(rows)
        self.engine.set_train_batch_size(self.job.config.train.global_batch)
        self.engine.micro_steps = 0

    def warm_up(self, batches: list[PaddedBatch]) -> None:
        """On the very shapes that are timed, with one iteration of either kind."""
        with mock.patch.object(self.engine.module, "grad_window", 1):
            for batch in batches:
                self.micro_step(batch, 2)

    def micro_step(self, batch: PaddedBatch, depth: int) -> Tensor:
        on_device = PaddedBatch(*(each.to(self.topology.device, non_blocking=True) for each in batch))
        loss = self.engine(on_device, depth, torch.zeros((), device=self.topology.device, requires_grad=True))
        self.engine.backward(loss)
        self.engine.step()
        return loss.detach()

    def pad(self, samples: Sequence[Sample]) -> PaddedBatch:
        length = -(-max(len(sample.input_ids) for sample in samples) // self.row_multiple) * self.row_multiple

        def padded(rows: Any, filler: Any) -> np.ndarray:
            return np.stack([np.pad(row, (0, length - len(row)), constant_values=filler) for row in rows])

        special = self.job.corpus.tokenizer.special
        ids = padded((sample.input_ids.astype(np.int64) for sample in samples), special.begin_text)
        supervised = padded((sample.supervised for sample in samples), False) & (np.arange(length) > 0)
        tiles = np.concatenate([sample.tiles for sample in samples])
        columns = (
            ids,
            tiles,
            np.flatnonzero(ids == special.image),
            np.flatnonzero(supervised) - 1,
            ids[supervised],
        )
        return PaddedBatch(*map(torch.from_numpy, columns))


def _accelerate(model: HiveModel, baseline: Baseline, compiled: bool) -> None:
    assert model.vision is not None
    if baseline.torchao_fp8:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        if model.vision.config.tokens_per_tile % FP8_ALIGNMENT:  # The cues pass it with no row's padding.
            padding = Float8LinearConfig(pad_inner_dim=True)
            model.adapter_input = convert_to_float8_training(model.adapter_input, config=padding)
        convert_to_float8_training(model, module_filter_fn=lambda layer, _: isinstance(layer, Projection))
        for adapter in (model.adapter_state, model.adapter_input) if compiled else ():
            adapter.compile(dynamic=True, fullgraph=True)
    for stack in (model.prelude, model.core, model.coda, model.vision.encoder.blocks):
        for name, block in list(stack.named_children()):
            if baseline.recompute:
                stack.set_submodule(name, Recomputed(block))
            if compiled:
                stack.get_submodule(name).compile(dynamic=True, fullgraph=True)
    torch._dynamo.config.recompile_limit = 64


def group_by_length(job: Job, steps: Sequence[int], size: int) -> list[Group]:
    """The samples of these steps, in groups of `size`."""
    config, order = job.config, job.corpus.order(job.config.run.seed)
    ids = np.concatenate([order.batch(step, config.train.global_batch) for step in steps])
    depths = np.concatenate([draw_depths(config, step, (step - 1) / job.steps) for step in steps])
    tokens = job.corpus.lengths(ids).tokens
    groups, owed = [], 0
    for members in np.argsort(-tokens, kind="stable").reshape(-1, size):
        owed += int(tokens[members] @ depths[members])
        depth = max(1, round(owed / tokens[members].sum()))
        owed -= depth * int(tokens[members].sum())
        groups.append(Group(ids[members], depth))
    return groups


def check_comparable(config: Config, baselines: Sequence[str]) -> None:
    if baselines and config.train.lora:
        raise UserError("the baselines have no LoRA; to run without them, end the command with --baselines")


def speedups(ours: float, rates: dict[str, float]) -> dict[str, float]:
    """Our rate over the fastest of each family of baselines."""
    families = {"speedup": BASELINES, "speedup_zero3": ["zero3"], "speedup_fp8_baseline": FP8_BASELINES}
    fastest = {key: max(rates.get(name, 0) for name in names) for key, names in families.items()}
    return {key: ours / rate for key, rate in fastest.items() if rate}
