"""What a layout should cost in time and memory, from the trainer's own planner. Nothing here is measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hive_mega.config import Config, ModelConfig
from hive_mega.model.hive import HiveModel
from hive_mega.parallel.shards import shard_of
from hive_mega.schedule.depths import draw_depths
from hive_mega.schedule.hardware import Hardware
from hive_mega.schedule.layout import Layout
from hive_mega.schedule.order import Lengths
from hive_mega.schedule.plan import create_planner
from hive_mega.schedule.timetable import Compute, Operation, Timetable

UPDATE_BYTES = 80  # Memory traffic per trained element: copies of its gradient, the norm, clipping and AdamW.
PREPARE_BYTES = 16  # Per element of a shard: clearing its gradient, and preparing its operands.
HOST_BYTES_PER_S = 40e9  # What an offloaded update gets.
WORKSPACE_BYTES = 4 * 2**30  # The CUDA context, NCCL's buffers, logits and one block's temporaries.


@dataclass(frozen=True)
class Prediction:
    layout: Layout
    seconds: float  # These three are totals over the simulated steps.
    tokens: int
    flop: float
    busy_share: float  # Of the ranks' time, spent computing.
    memory_bytes: float  # On the fullest device.
    timetable: Timetable  # Of one replica in the first step.


class Predictor:
    def __init__(self, config: Config, layout: Layout, hardware: Hardware) -> None:
        self.config, self.layout, self.hardware = config, layout, hardware
        self.planner = create_planner(config, layout, hardware)
        backbone, stages = config.model.backbone, range(layout.stages)
        model = HiveModel.on_meta(ModelConfig(backbone=backbone, vision=config.model.vision))
        # Each stage's parameters on its last tensor-parallel rank, whose shards are the largest.
        self.shapes: list[dict[str, tuple[int, ...]]] = [{} for _ in stages]
        for name, parameter in model.named_parameters():
            shard = shard_of(name, tuple(parameter.shape), backbone, layout.tensor - 1, layout.tensor)
            for stage in self.planner.placement.stages_of(name):
                self.shapes[stage][name] = shard.padded_shape

    def predict(
        self, batches: Sequence[Lengths], first_step: int = 1, replicas: int | None = None
    ) -> Prediction:
        """`batches` are consecutive steps'. `replicas` limits the simulation to each step's dearest few."""
        config, stages = self.config, range(self.layout.stages)
        seconds = busy = flop = memory = 0.0
        timetables = []
        overheads = [(self._update_seconds(stage), self._collective_seconds(stage)) for stage in stages]
        for step, lengths in enumerate(batches, first_step):
            plan = self.planner.plan_step(np.arange(len(lengths.tokens)), lengths, draw_depths(config, step))
            dearest = np.argsort(-plan.loads)[:replicas]
            simulated = [self.planner.plan_replica(plan, replica).timetable for replica in dearest]
            timetables.append(simulated[0])
            seconds += max(each.seconds for each in simulated) + max(map(sum, overheads))
            computing = np.mean([each.busy_seconds(stage) for each in simulated for stage in stages])
            share_of_mean = plan.loads.mean() / plan.loads[dearest].mean()
            busy += computing * share_of_mean + np.mean([update for update, _ in overheads])
            flop += plan.costs.sum()
            peaks = (
                self._memory_bytes(stage, each.programs[stage]) for each in simulated for stage in stages
            )
            memory = max(memory, *peaks)
        tokens = sum(int(lengths.tokens.sum()) for lengths in batches)
        return Prediction(self.layout, seconds, tokens, flop, busy / seconds, memory, timetables[0])

    def _elements(self, stage: int) -> tuple[int, int]:
        """All, and the trained ones."""
        sizes = {name: math.prod(shape) for name, shape in self.shapes[stage].items()}
        return sum(sizes.values()), sum(sizes[name] for name in filter(self.config.train.trains, sizes))

    def _update_seconds(self, stage: int) -> float:
        elements, trained = self._elements(stage)
        bandwidth = self.hardware.memory_bytes_per_s
        update_bandwidth = HOST_BYTES_PER_S if self.config.train.offload else bandwidth
        update = UPDATE_BYTES * trained / self.layout.replicas / update_bandwidth
        return update + PREPARE_BYTES * elements / bandwidth

    def _collective_seconds(self, stage: int) -> float:
        """One gather of the trained weights and one reduction of their fp32 gradients, as rings."""
        hardware, replicas, tensor = self.hardware, self.layout.replicas, self.layout.tensor
        # A ring enters a node through the network links of all its ranks there.
        links = max(1, hardware.devices_per_node // tensor)
        bandwidth = min(hardware.node_bytes_per_s, links * hardware.link(replicas * tensor))
        matrices = sum(
            len(shape) > 1 and self.config.train.trains(name) for name, shape in self.shapes[stage].items()
        )
        moved = (self.config.element_bytes + 4) * self._elements(stage)[1] * (replicas - 1) / replicas
        return moved / bandwidth + 1.5 * matrices * (replicas - 1) * hardware.hop_s

    def _memory_bytes(self, stage: int, program: list[Operation]) -> float:
        (elements, trained), replicas = self._elements(stage), self.layout.replicas
        fp8_copies = 2 * self.config.uses_fp8
        weights = (self.config.element_bytes + fp8_copies) * elements + 4 * trained
        sharded_bytes = self.config.element_bytes * (replicas > 1) + 16 * (not self.config.train.offload)
        optimizer = sharded_bytes * trained / replicas
        changes = [
            (-1 if op.backward else 1) * op.segment.cost.kept for op in program if isinstance(op, Compute)
        ]
        return (
            WORKSPACE_BYTES + weights + optimizer + self.config.element_bytes * np.cumsum([0, *changes]).max()
        )
