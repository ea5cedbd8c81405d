"""What a layout should cost in time and memory, from the trainer's own planner. Nothing here is measured."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from hive_mega.config import Config
from hive_mega.job.planner import planner_for
from hive_mega.planning.depths import draw_depths
from hive_mega.planning.hardware import Hardware
from hive_mega.planning.layout import Layout
from hive_mega.planning.memory import OUTSIDE_BYTES, StageWeights
from hive_mega.planning.order import Lengths
from hive_mega.planning.plan import ReplicaPlan
from hive_mega.planning.timetable import Compute, Timetable
from hive_mega.predict.muon import muon_bytes, muon_seconds

UPDATE_BYTES = 55  # Memory traffic per trained element: its gradient's copy, the norm, clipping and AdamW.
# Per element of a trained matrix in FP8: its two casts in each step, and its gradient in each micro-batch.
FP8_CAST_BYTES, FP8_GRADIENT_BYTES = 9, 9
MERGE_BYTES = (
    12  # Per element of a matrix under LoRA: the factors' product in fp32, and its sum with the matrix.
)
HOST_BYTES_PER_S = 40e9  # What an offloaded update gets.
COLLECTIVES = 100  # In a step, on a stage that holds the whole model.
OVERLAP_SHARE = 0.3  # Of a step's computation, at its start and its end, can have collectives beside it.


@dataclass(frozen=True)
class Prediction:
    layout: Layout
    seconds: float  # These three are totals over the simulated steps.
    tokens: int
    flop: float
    busy_share: float  # Of the ranks' time, spent computing.
    memory_bytes: float  # On the fullest device.
    timetable: Timetable  # Of one replica in the last of them.


class Predictor:
    def __init__(self, config: Config, layout: Layout, hardware: Hardware) -> None:
        self.config, self.layout, self.hardware = config, layout, hardware
        self.planner = planner_for(config, layout, hardware)
        self.weights = self.planner.weights

    def predict(
        self,
        batches: Sequence[Lengths],
        first_step: int = 1,
        replicas: int | None = None,
        progress: Sequence[float] = (),
    ) -> Prediction:
        """`batches` are consecutive steps'. `replicas` limits the simulation to each step's dearest few.

        `progress` places each of them on the depth's ramp. By default they are past it.
        """
        config, stages = self.config, range(self.layout.stages)
        seconds = busy = flop = memory = 0.0
        for step, (lengths, done) in enumerate(zip(batches, progress or repeat(1), strict=False), first_step):
            depths = draw_depths(config, step, done)
            plan = self.planner.plan_step(np.arange(len(depths)), lengths, depths)
            tokens = np.array([lengths.tokens[share].sum() for share in plan.shares])
            # More tokens may take one more micro-batch, and the most memory.
            dearest = np.union1d(np.argsort(-plan.loads)[:replicas], [tokens.argmax()])
            simulated = [self.planner.plan_replica(plan, replica) for replica in dearest.tolist()]
            slowest = max(simulated, key=self._step_seconds)
            seconds += self._step_seconds(slowest)
            computing = [
                each.timetable.busy_seconds(stage) + self._weight_seconds(self.weights[stage], each)
                for each in simulated
                for stage in stages
            ]
            busy += np.mean(computing) * plan.loads.mean() / plan.loads[dearest].mean()
            flop += plan.costs.sum()
            peaks = (self.memory_bytes(stage, each.timetable) for each in simulated for stage in stages)
            memory = max(memory, *peaks)
        all_tokens = sum(int(lengths.tokens.sum()) for lengths in batches)
        return Prediction(self.layout, seconds, all_tokens, flop, busy / seconds, memory, slowest.timetable)

    def _step_seconds(self, plan: ReplicaPlan) -> float:
        computing = plan.timetable.seconds

        def overhead(weights: StageWeights) -> float:
            collectives = self._collective_seconds(weights)
            hidden = min(collectives * self.hardware.pace_beside_collective, OVERLAP_SHARE * computing)
            return self._weight_seconds(weights, plan) + collectives - hidden

        return computing + max(map(overhead, self.weights))

    def _weight_seconds(self, weights: StageWeights, plan: ReplicaPlan) -> float:
        config, bandwidth = self.config, self.hardware.memory_bytes_per_s
        update = UPDATE_BYTES * weights.trained / self.layout.replicas
        gradients = FP8_GRADIENT_BYTES * len(plan.micro_batches) * (weights.matrices - weights.merged)
        fp8 = FP8_CAST_BYTES * weights.matrices + gradients
        fp8 *= config.uses_fp8 and config.train.trains_backbone
        update_rate = HOST_BYTES_PER_S if config.train.offload else bandwidth
        return (
            update / update_rate
            + muon_seconds(weights, self.hardware, update_rate)
            + (fp8 + MERGE_BYTES * weights.merged) / bandwidth
        )

    def _collective_seconds(self, weights: StageWeights) -> float:
        """One gather of the trained weights and one reduction of their fp32 gradients, as rings."""
        hardware, replicas, tensor = self.hardware, self.layout.replicas, self.layout.tensor
        # A ring enters a node through the network links of all its ranks there.
        links = max(1, hardware.devices_per_node // tensor)
        bandwidth = min(hardware.node_bytes_per_s, links * hardware.link(replicas * tensor))
        moved = (self.config.element_bytes + 4) * weights.trained * (replicas - 1) / replicas
        count = COLLECTIVES / self.layout.stages * weights.trained / weights.elements
        return moved / bandwidth + count * (replicas - 1) * hardware.hop_s

    def memory_bytes(self, stage: int, timetable: Timetable) -> float:
        computes = [op for op in timetable.programs[stage] if isinstance(op, Compute)]
        last = {op.segment.micro_batch: op for op in computes if op.segment.part == "core"}
        kept, most, deferred = 0.0, 0.0, defaultdict[int, float](float)
        for op in computes:
            index = op.segment.micro_batch
            kept += -op.segment.cost.kept if op.backward else op.segment.cost.kept
            if op.backward and op.segment.part == "core":
                deferred[index] += op.segment.cost.kept * self.planner.activations.deferred_share
            most = max(most, kept + sum(deferred.values()))
            if op is last.get(index):
                deferred.pop(index, None)
        tokens = max((op.segment.inputs[0].rows for op in computes if op.segment.inputs), default=0)
        passing = tokens * self.planner.activations.passing_per_token
        weights = self.weights[stage]
        return OUTSIDE_BYTES + weights.device_bytes + max(most + passing, muon_bytes(weights))
