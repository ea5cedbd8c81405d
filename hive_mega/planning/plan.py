"""The plan of a step. Every rank derives the same one from the length index, with no communication."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hive_mega.config import Config
from hive_mega.config.anatomy import BackboneCost
from hive_mega.planning.balance import balance, packings
from hive_mega.planning.cost import CostModel
from hive_mega.planning.depths import typical_depth
from hive_mega.planning.hardware import Hardware, Speeds
from hive_mega.planning.layout import Layout
from hive_mega.planning.memory import Activations, StageWeights
from hive_mega.planning.micro_batch import Member, MicroBatch
from hive_mega.planning.order import Lengths
from hive_mega.planning.placement import Placement, literal_placement, ring_placement
from hive_mega.planning.segments import SegmentBuilder
from hive_mega.planning.timetable import Timetable, build_timetable

# Micro-batches per stage to try on a ring: more keep it full, fewer make larger matrix products.
RING_FILLS = (1, 2, 4)


@dataclass(frozen=True)
class StepPlan:
    """The global batch and its division among the replicas, each of which is one pipeline of ranks."""

    members: list[Member]
    costs: np.ndarray  # FLOP of each member.
    efforts: np.ndarray  # The same, each kind weighted by its slowness.
    shares: list[np.ndarray]  # The slots of each replica.

    @cached_property
    def tokens(self) -> int:
        return sum(member.tokens for member in self.members)

    @cached_property
    def supervised(self) -> int:
        return sum(member.supervised for member in self.members)

    @cached_property
    def loads(self) -> np.ndarray:
        """The effort of each replica."""
        return np.array([self.efforts[share].sum() for share in self.shares])

    @property
    def balance(self) -> float:
        """The mean replica's effort over the dearest one's."""
        return float(self.loads.mean() / self.loads.max())


@dataclass(frozen=True)
class ReplicaPlan:
    micro_batches: list[MicroBatch]
    timetable: Timetable


class Budget(NamedTuple):
    """How large a micro-batch may be, and how much all those in flight may keep on one stage."""

    tokens: float
    tokens_per_tile: float  # What a tile counts as, besides its own tokens.
    kept_bytes: float


@dataclass(frozen=True)
class Planner:
    cost: CostModel
    activations: Activations
    weights: list[StageWeights]
    placement: Placement
    speeds: Speeds
    replicas: int
    budget: Budget

    @cached_property
    def effort(self) -> CostModel:
        hardware, rank = self.speeds.hardware, self.cost.lora_rank
        # A thinner product than this takes as long, since it waits for memory.
        least_rank = hardware.flop_per_s / hardware.memory_bytes_per_s
        return replace(self.cost, slowness=hardware.slowness, lora_rank=rank and max(rank, least_rank))

    def plan_step(self, ids: np.ndarray, lengths: Lengths, depths: np.ndarray) -> StepPlan:
        rows = zip(*(column.tolist() for column in (ids, depths, *lengths)), strict=True)
        members = [Member(slot, *row) for slot, row in enumerate(rows)]
        costs, efforts = (model.training(lengths, depths) for model in (self.cost, self.effort))
        return StepPlan(members, costs, efforts, balance(efforts, self.replicas))

    def plan_replica(self, step: StepPlan, replica: int, training: bool = True) -> ReplicaPlan:
        """On a ring, the quickest of a few ways to cut the replica's share."""
        share, stages = step.shares[replica], self.placement.stages
        is_ring = stages > 1 and len(share) > 0
        counts = sorted({min(len(share), round(fill * stages)) for fill in RING_FILLS}) if is_ring else [1]
        plans = []
        for count in counts:
            batches = self._cut(step, share, count)
            builders = (
                SegmentBuilder(i, batch, self.placement, self.effort, self.activations, training)
                for i, batch in enumerate(batches)
            )
            graphs = [builder.build() for builder in builders]
            plans.append(
                ReplicaPlan(batches, build_timetable(graphs, stages, self.budget.kept_bytes, self.speeds))
            )
        return min(plans, key=lambda plan: plan.timetable.seconds)

    def merger_samples(self, step: StepPlan) -> list[int]:
        """How many of the step's samples give each cue merger a gradient."""
        cues = self._micro_batch(sorted(step.members, key=lambda member: -member.depth)).cues
        taps = range(len(self.cost.vision.taps))
        return [sum(cue.samples for cue in cues if cue.trains and cue.tap == tap) for tap in taps]

    def _micro_batch(self, members: list[Member]) -> MicroBatch:
        vision = self.cost.vision
        return MicroBatch(tuple(members), len(vision.taps), self.cost.grad_window, vision.cues_persist)

    def _cut(self, step: StepPlan, share: np.ndarray, count: int) -> list[MicroBatch]:
        """Into `count` micro-batches of even cost, or more where the budget asks for it."""
        members, batches = step.members, []
        sizes = np.zeros(len(members))
        sizes[share] = [members[i].tokens + members[i].tiles * self.budget.tokens_per_tile for i in share]
        for group in balance(step.efforts[share], count) if count > 1 else [slice(None)]:
            deepest_first = sorted(
                share[group].tolist(), key=lambda slot: (-members[slot].depth, -sizes[slot])
            )
            ways = packings(deepest_first, sizes, self.budget.tokens)
            fewest_rounds = min(ways, key=lambda bins: sum(members[slots[0]].depth for slots in bins))
            batches += [self._micro_batch([members[slot] for slot in slots]) for slots in fewest_rounds]
        return batches


def create_planner(
    config: Config, backbone_cost: BackboneCost, layout: Layout, hardware: Hardware
) -> Planner:
    model, depth, data = config.model, config.depth, config.data
    cost = CostModel(
        model.backbone,
        backbone_cost,
        model.vision,
        depth.grad_window,
        config.train.trains_backbone,
        config.train.trains_encoder,
        config.train.lora.rank if config.train.lora else 0,
    )
    if config.parallel.placement == "literal":
        placement = literal_placement(model.backbone)
    else:
        mean_depth = float(typical_depth(depth))
        placement = ring_placement(cost, layout.stages, mean_depth, data.max_tokens // 2, data.max_tiles + 1)
    speeds = Speeds(hardware, layout, row_bytes=model.backbone.width * config.element_bytes)
    activations = Activations(config, backbone_cost, layout)
    weights = [
        StageWeights(config, backbone_cost, layout, placement, stage) for stage in range(layout.stages)
    ]
    budget = _budget(config, activations, hardware, weights)
    return Planner(cost, activations, weights, placement, speeds, layout.replicas, budget)


def _budget(
    config: Config, activations: Activations, hardware: Hardware, weights: list[StageWeights]
) -> Budget:
    # A stage holds fewer weights and gradients than a whole replica, and activations may take their room.
    in_flight, per_token = 2 - 1 / len(weights), activations.per_token
    most_per_token = per_token + activations.per_tile / config.model.vision.tokens_per_tile
    tokens: float = config.train.micro_batch_tokens or hardware.most_tokens
    as_counted = Budget(tokens, 0, in_flight * tokens * most_per_token)
    if config.train.micro_batch_tokens:
        return as_counted
    room = min(each.room(hardware.memory_bytes) for each in weights)
    if room >= as_counted.kept_bytes + tokens * activations.passing_per_token:
        return as_counted
    tokens = min(tokens, room / (in_flight * per_token + activations.passing_per_token))
    return Budget(tokens, activations.per_tile / per_token, room - tokens * activations.passing_per_token)
