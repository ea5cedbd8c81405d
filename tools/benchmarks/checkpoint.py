"""Saving and loading, beside DeepSpeed's own save_checkpoint of the same model under stock ZeRO-3."""

import argparse
import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.ranks import run_on_ranks
from benchmarks.timing import synchronized_clock
from benchmarks.workload import Workload, drawn_workload
from hive_mega.checkpoint.format import list_checkpoints
from hive_mega.cluster.launcher import Launch
from hive_mega.files import sync
from hive_mega.job.preparation import prepare_job
from hive_mega.model.hive import HiveModel
from hive_mega.parallel.topology import Topology, connect
from hive_mega.parallel.zero import start_engine
from hive_mega.train.loop import Training

CPU_MODEL = ("model.backbone.width=1408", "model.backbone.mlp_width=4096")  # Over 200M parameters.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=int, default=2)
    add("--saves", type=int, default=3, help="saves by each side; the median counts")
    add("--folder", type=Path, default=Path(), help="where to write, which decides the disk (default: here)")
    add("--size", choices=("200M", "paper", "tiny"), default="200M")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    size, overrides = ("sixth", CPU_MODEL) if arguments.size == "200M" else (arguments.size, ())
    settings = *overrides, "compile=false", "train.global_batch=2", "depth.fixed=4"
    with tempfile.TemporaryDirectory(dir=arguments.folder.resolve(), prefix="hive-benchmark-") as folder:
        workload = drawn_workload(size, 3, Path(folder), 8, *settings, steps=arguments.saves)
        ours = run_on_ranks(arguments.ranks, time_ours, workload)
        load = run_on_ranks(arguments.ranks, time_load, workload.changed("parallel.tensor=2"))
        shutil.rmtree(Path(folder, "run"))
        stock = run_on_ranks(arguments.ranks, time_deepspeed, workload)
    return {
        "parameters": ours.pop("parameters"),
        "ours": ours,
        "deepspeed": stock,
        "stall_share": ours["stall_seconds"] / stock["stall_seconds"],
        "safe_share": ours["safe_seconds"] / stock["safe_seconds"],
        "load_on_another_layout": load,
    }


def time_ours(workload: Workload) -> dict[str, Any]:
    launch = Launch.from_environment()
    job = prepare_job(workload.changed(f"checkpoint.keep={workload.steps}").request, launch.ranks)
    with connect(launch, job.layout) as topology:
        training = Training(job, topology)
        if topology.is_main:
            job.run.path.mkdir()
            job.run.begin(job.record(done=0), job.config, [])
        training.step(training.prefetcher.stream(range(1, 2)))
        checkpointer = training.checkpointer
        figures = _time_saves(checkpointer.save, lambda _: checkpointer.wait(), workload.steps, topology)
    parameters = sum(map(math.prod, training.trainer.sharded.shapes.values()))
    return {"parameters": parameters, **figures, **_size_of(list_checkpoints(job.run.path)[-1])}


def time_load(workload: Workload) -> dict[str, Any]:
    launch = Launch.from_environment()
    job = prepare_job(workload.request, launch.ranks)
    with connect(launch, job.layout) as topology:
        checkpointer = Training(job, topology).checkpointer
        start = synchronized_clock(topology)
        step = checkpointer.resume(job.checkpoints())
        return {"layout": str(job.layout), "step": step, "seconds": synchronized_clock(topology) - start}


class SameParameters(nn.Module):
    """A save depends on the parameters alone, so any loss that reaches them all will do."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        for index, parameter in enumerate(model.parameters()):
            self.register_parameter(str(index), parameter)

    def forward(self) -> Tensor:
        return torch.stack([parameter.sum() for parameter in self.parameters()]).sum()


def time_deepspeed(workload: Workload) -> dict[str, Any]:
    launch = Launch.from_environment()
    job = prepare_job(workload.request, launch.ranks)
    with connect(launch, job.layout) as topology:
        weights = job.initial_weights(topology.device)
        model = SameParameters(HiveModel.from_weights(job.model, weights, torch.bfloat16, topology.device))
        settings = {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": 3},
        }
        engine = start_engine(model, torch.optim.AdamW(model.parameters(), fused=True), settings)
        engine.backward(engine())
        engine.step()  # Creates Adam's state.

        def make_safe(step: int) -> None:
            folder = job.run.path / str(step)
            for path in [*sorted(folder.iterdir())[launch.rank :: launch.ranks], folder, folder.parent]:
                sync(path)

        def discard(step: int) -> None:
            """Untimed. It frees the page cache, so that the next save need not fault in new memory."""
            if topology.is_main and step < workload.steps:
                shutil.rmtree(job.run.path / str(step))

        figures = _time_saves(
            lambda step: engine.save_checkpoint(job.run.path, str(step)),
            make_safe,
            workload.steps,
            topology,
            discard,
        )
    return figures | _size_of(job.run.path / str(workload.steps))


def _time_saves(
    save: Callable[[int], None],
    make_safe: Callable[[int], None],
    count: int,
    topology: Topology,
    after: Callable[[int], None] = lambda step: None,
) -> dict[str, float]:
    stalls, safes = [], []
    for step in range(1, count + 1):
        start = synchronized_clock(topology)
        save(step)
        stalls.append(synchronized_clock(topology) - start)
        make_safe(step)
        safes.append(synchronized_clock(topology) - start)
        after(step)
    return {
        "stall_seconds": median(stalls),
        "safe_seconds": median(safes),
        "first_stall_seconds": stalls[0],
        "first_safe_seconds": safes[0],
    }


def _size_of(folder: Path) -> dict[str, float]:
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    return {"gib": sum(sizes) / 2**30, "files": len(sizes)}
