"""One optimizer step, and one validation, on this rank."""

import gc
from collections.abc import Iterable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from hive_mega.config import Config, ModelConfig
from hive_mega.kernels.compiling import check_compiler
from hive_mega.kernels.resident import choose_products, storage_dtype
from hive_mega.parallel.executor import Executor
from hive_mega.parallel.sharded_model import ShardedModel
from hive_mega.parallel.stopwatch import Stopwatch
from hive_mega.parallel.topology import Topology
from hive_mega.planning.placement import Placement
from hive_mega.seeds import Stream, derive_seed
from hive_mega.train.fast_path import accelerate
from hive_mega.train.feed import Work
from hive_mega.train.fp8_check import check_fp8_kernels
from hive_mega.train.packed_pass import PackedPass
from hive_mega.train.probes import Probe


class Trainer:
    def __init__(self, config: Config, model: ModelConfig, placement: Placement, topology: Topology) -> None:
        self.config, self.topology = config, topology
        self.dtype = storage_dtype(config.precision)
        with topology.together():
            if config.compile:
                check_compiler(topology.device)
            defers = config.defers_fp8_gradients(on_gpu=topology.device.type == "cuda")
            products = choose_products(config.precision, topology.device, config.compile, defers)
            if config.uses_fp8:
                check_fp8_kernels(model.backbone, products, topology.device, config.compile)
                gc.collect()  # Its compiled block refers to itself, and has 3 GiB at the paper's size.
        self.sharded = ShardedModel(model, config.train, placement, topology, self.dtype)
        accelerate(self.sharded.model, products, config.train.recompute, config.compile)
        self.stopwatch = Stopwatch(topology)

    def step(self, work: Work, lr: float) -> tuple[float, float]:
        """Returns the mean loss over the whole step's supervised tokens, and the gradient's norm."""
        scores = self._gradients(work)
        with self.stopwatch.phase("optimizer"):
            return self.sharded.update(lr, loss=scores[0] / max(work.plan.supervised, 1))

    def rehearse(self, work: Work) -> float:
        """The loss of a step that changes nothing. It compiles, and takes memory, as a real one would."""
        scores = self._gradients(work)
        self.stopwatch.take()
        return scores[0].item() / max(work.plan.supervised, 1)

    def validate(self, works: Iterable[Work], probe: Probe | None = None) -> tuple[float, float]:
        """Returns the loss, and the share of samples that greedy decoding would answer exactly."""
        scores, supervised, samples = self._no_scores(), 0, 0
        for work in works:
            scores += self._run(work, backward=False, probe=probe)
            supervised += work.plan.supervised
            samples += len(work.plan.members)
        dist.all_reduce(scores)
        self.stopwatch.take()
        return scores[0].item() / supervised, scores[1].item() / samples

    def _gradients(self, work: Work) -> Tensor:
        """Leaves them summed over the replicas. Returns all ranks' scores."""
        phase = self.stopwatch.phase
        with phase("compute"):
            scores = self._run(work, backward=True)
        with phase("waiting"):
            dist.all_reduce(scores)
        with phase("communication"):
            self.sharded.weights.finish_reductions()
        return scores

    def _run(self, work: Work, backward: bool, probe: Probe | None = None) -> Tensor:
        """This rank's program. Returns its share of the scores."""
        topology, model = self.topology, self.sharded.model
        state_seed = partial(derive_seed, self.config.run.seed, Stream.STATES, work.step)
        passes = [
            PackedPass(
                model,
                batch,
                tensors.to(topology.device),
                self.dtype,
                self.config.data.max_tokens,
                state_seed,
                loss_weight=1 / max(work.plan.supervised, 1),
                probe=probe or Probe(),
            )
            for batch, tensors in zip(work.own.micro_batches, work.tensors, strict=True)
        ]
        executor = Executor(
            lambda segment, inputs: passes[segment.micro_batch].run(segment, inputs),
            self.stopwatch,
            model.config.backbone.width,
            self.dtype,
        )
        program = work.own.timetable.programs[topology.place.stage]
        with self.sharded.weights.serving(program, backward, self.stopwatch) as around:
            executor.run(program, around)
        counted = [
            each.scores for each in passes if each.scores is not None and topology.place.tensor_rank == 0
        ]
        return sum(counted, self._no_scores())

    def _no_scores(self) -> Tensor:
        return torch.zeros(2, dtype=torch.float64, device=self.topology.device)
