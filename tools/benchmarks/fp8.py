"""FP8 against bf16 at depth 32: the first step's gradients, and the loss after many steps."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from benchmarks.workload import Workload, add_workload_arguments, create_workload
from hive_mega.cluster.launcher import Launch
from hive_mega.job.preparation import prepare_job
from hive_mega.parallel.topology import Topology, connect
from hive_mega.planning.layout import Layout
from hive_mega.train.loop import Training

LAST_STEPS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument("--precision", choices=("fp8", "fp8_te"), default="fp8")
    parser.set_defaults(steps=200, size="sixth" if torch.cuda.is_available() else "tiny")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    # The paper's own rate would barely move fresh weights.
    arguments.overrides = [
        "depth.fixed=32",
        "model.vision.taps=[]",  # At this depth no cue merger would learn.
        "train.lr=1e-3",
        f"train.steps={arguments.steps}",
        *arguments.overrides,
    ]
    with tempfile.TemporaryDirectory() as folder, connect(Launch(), Layout()) as topology:
        workload = create_workload(arguments, Path(folder))
        exact, exact_losses = _train(workload.changed("precision=bf16"), topology)
        rounded, rounded_losses = _train(workload.changed(f"precision={arguments.precision}"), topology)
    cosines = {
        name: torch.cosine_similarity(gradient.double(), rounded[name].double(), dim=0, eps=1e-30).item()
        for name, gradient in exact.items()
    }
    last = {"bf16": fmean(exact_losses[-LAST_STEPS:]), "fp8": fmean(rounded_losses[-LAST_STEPS:])}
    return {
        "worst_cosine": min(cosines.values()),
        "worst_matrix": min(cosines, key=cosines.__getitem__),
        "first_loss": exact_losses[0],
        "last_loss": last,
        "loss_gap_percent": 100 * (last["fp8"] / last["bf16"] - 1),
    }


def _train(workload: Workload, topology: Topology) -> tuple[dict[str, Tensor], list[float]]:
    training = Training(prepare_job(workload.request, 1), topology)
    sharded = training.trainer.sharded
    works = training.prefetcher.stream(range(1, workload.steps + 1))
    losses = [training.step(works)["loss"]]
    # After one step, Adam's first moment is a multiple of the gradient.
    matrices = [name for name in sharded.trained if len(sharded.shapes[name]) == 2]
    gradients = {name: sharded.piece(name, "exp_avg").to("cpu", copy=True) for name in matrices}
    return gradients, losses + [training.step(works)["loss"] for _ in range(workload.steps - 1)]
