"""The best that a user can assemble today: the plain model with compiled blocks, in bf16, on stock DeepSpeed.

It runs the samples that hive-mega ran, with the same total of tokens times depth. They are grouped by
length over the whole run and padded, and all ranks share one depth per micro-batch, as Huginn trained.
"""

import logging
from dataclasses import dataclass
from typing import Any

import deepspeed
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.timing import compiled_graphs, synchronized_clock
from benchmarks.workload import Workload
from hive_mega.model.hive import HiveModel
from hive_mega.parallel.launcher import Launch
from hive_mega.parallel.topology import Topology, connect
from hive_mega.parallel.zero import start_engine
from hive_mega.schedule.depths import draw_depths
from hive_mega.schedule.layout import Layout
from hive_mega.train.fast_path import Recomputed
from hive_mega.train.job import Job, prepare_job

IGNORED = -100


@dataclass(frozen=True)
class Baseline:
    zero_stage: int
    rows: int  # Samples in a rank's micro-batch.
    recompute: bool = False
    torchao_fp8: bool = False


class WithLoss(nn.Module):
    def __init__(self, model: HiveModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, labels: Tensor, tiles: Tensor, depth: int, grad_window: int
    ) -> Tensor:
        logits = self.model(input_ids, depth, tiles=tiles, grad_window=grad_window).logits
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), ignore_index=IGNORED)


def time_baseline(workload: Workload, baseline: Baseline) -> dict[str, Any] | None:
    """None if it does not fit in memory."""
    launch = Launch.from_environment()
    job = prepare_job(workload.changed("parallel.tensor=1", "parallel.pipeline=1").config, launch.ranks)
    with connect(launch, Layout(launch.ranks)) as topology:
        try:
            return _time(job, workload.steps, baseline, topology)
        except torch.OutOfMemoryError:
            return None


def _time(job: Job, steps: int, baseline: Baseline, topology: Topology) -> dict[str, Any]:
    engine = _start(job, baseline, topology)
    rank, ranks = topology.launch.rank, topology.launch.ranks
    timed = _micro_batches(job, range(2, steps + 2), baseline.rows * ranks)
    loader: DataLoader = DataLoader(
        job.corpus,  # type: ignore[arg-type]
        batch_sampler=[ids[rank::ranks].tolist() for ids, _ in 2 * timed],
        collate_fn=_pad,
        num_workers=job.config.data.workers,
        multiprocessing_context="fork" if job.config.data.workers else None,
        pin_memory=topology.device.type == "cuda",
    )
    batches = iter(loader)

    def run(depths: list[int], grad_window: int) -> float:
        for depth in depths:
            tensors = [tensor.to(topology.device, non_blocking=True) for tensor in next(batches)]
            engine.backward(engine(*tensors, depth, grad_window))
            engine.step()
        return synchronized_clock(topology)

    # It warms up on the very shapes that are timed, with one iteration of either kind.
    start = run([2] * len(timed), grad_window=1)
    graphs = compiled_graphs()
    seconds = run([depth for _, depth in timed], job.config.depth.grad_window) - start
    tokens = [job.corpus.lengths(ids).tokens for ids, _ in timed]
    padded = sum(baseline.rows * each[r::ranks].max() for each in tokens for r in range(ranks))
    return {
        "tokens_per_s": int(np.sum(tokens)) / seconds,
        "seconds": seconds,
        "rows": baseline.rows,
        "recompute": baseline.recompute,
        "padding_share": 1 - int(np.sum(tokens)) / int(padded),
        "recompilations": compiled_graphs() - graphs,
    }


def _start(job: Job, baseline: Baseline, topology: Topology) -> Any:
    config, train = job.config, job.config.train
    model = HiveModel.from_weights(
        job.model, job.initial_weights(topology.device), torch.bfloat16, topology.device
    )
    assert model.vision is not None
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(train.trains(name))
    if baseline.torchao_fp8:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(
            model,
            config=Float8LinearConfig(pad_inner_dim=True),  # Token counts are seldom multiples of 16.
            module_filter_fn=lambda _, name: not name.startswith("vision."),
        )
        for adapter in (model.adapter_state, model.adapter_input) if config.compile else ():
            adapter.compile(dynamic=True)
    for stack in (model.prelude, model.core, model.coda, model.vision.encoder.blocks):
        for name, block in list(stack.named_children()):
            if baseline.recompute:
                stack.set_submodule(name, Recomputed(block))
            if config.compile:
                # ZeRO-3's hooks break these graphs. Its cure, a leaf module, fails on a block run twice.
                stack.get_submodule(name).compile(dynamic=True)
    torch._dynamo.config.recompile_limit = 64
    torch._logging.set_logs(dynamo=logging.ERROR)  # ZeRO-3's hooks pass any limit, each with a long notice.
    module = WithLoss(model)
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    engine = start_engine(
        module,
        torch.optim.AdamW(trained, train.lr, train.betas, weight_decay=train.weight_decay, fused=True),
        {
            "train_micro_batch_size_per_gpu": baseline.rows,
            "train_batch_size": train.global_batch,
            "bf16": {"enabled": True},
            "gradient_clipping": train.clip,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": baseline.zero_stage},
        },
    )
    if baseline.zero_stage == 3:  # These are read without their module being called.
        for parameter in (model.vocabulary.weight, *model.vision.encoder.parameters(recurse=False)):
            deepspeed.zero.register_external_parameter(module, parameter)
    return engine


def _micro_batches(job: Job, steps: range, size: int) -> list[tuple[np.ndarray, int]]:
    """The ids of all ranks' samples, with their one depth."""
    config, batch = job.config, job.config.train.global_batch
    order = job.corpus.order(config.run.seed)
    ids = np.concatenate([order.batch(step, batch) for step in steps])
    depths = np.concatenate([draw_depths(config, step) for step in steps])
    tokens = job.corpus.lengths(ids).tokens
    micro_batches, owed = [], 0
    for group in np.argsort(-tokens, kind="stable").reshape(-1, size):
        owed += int(tokens[group] @ depths[group])
        depth = max(1, round(owed / tokens[group].sum()))
        owed -= depth * int(tokens[group].sum())
        micro_batches.append((ids[group], depth))
    return micro_batches


def _pad(samples: list[Any]) -> tuple[Tensor, Tensor, Tensor]:
    ids = [torch.from_numpy(sample.input_ids).long() for sample in samples]
    labels = [
        each.where(torch.from_numpy(sample.supervised), IGNORED)
        for each, sample in zip(ids, samples, strict=True)
    ]
    tiles = torch.from_numpy(np.concatenate([sample.tiles for sample in samples]))
    return (
        pad_sequence(ids, batch_first=True),
        pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        tiles,
    )
