"""A micro-batch's forward pass as a graph: segments that run on one stage, and the values between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from hive_mega.planning.cost import CostModel
from hive_mega.planning.memory import Activations
from hive_mega.planning.micro_batch import MicroBatch
from hive_mega.planning.placement import Placement

# `drive` is the adapter's product with e and the cues, which all rounds share.
Kind = Literal["vision", "prelude", "drive", "core", "coda"]
# By whether they enter inside the gradient window. The others travel apart, and no graph is built for them.
CUE_NAMES = {False: "early_cues", True: "trained_cues"}


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor of shape (rows, width), or the loss."""

    name: str
    rows: int
    needs_gradient: bool


class Cost(NamedTuple):
    backward: float  # What the backward pass costs, in forward passes; 0 if there is none.
    split_flop: float = 0  # Of the forward pass: what tensor parallelism divides,
    whole_flop: float = 0  # and what each of its ranks repeats.
    block_tokens: int = 0  # Tokens times the blocks that they pass.
    kept: float = 0  # Bytes held until the backward pass.


@dataclass(frozen=True, eq=False, slots=True)
class Segment:
    part: Kind
    micro_batch: int
    stage: int
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    cost: Cost
    blocks: range = range(0)
    round: int = 0

    @property
    def has_backward(self) -> bool:
        return self.cost.backward > 0


@dataclass(frozen=True)
class SegmentBuilder:
    index: int
    batch: MicroBatch
    placement: Placement
    costs: CostModel
    activations: Activations
    training: bool

    @cached_property
    def trains(self) -> bool:
        """With a frozen backbone, a micro-batch without images has nothing to train."""
        return self.training and (self.costs.trains_backbone or self.batch.tiles > 0)

    def build(self) -> list[Segment]:
        """In an order in which each follows what it reads."""
        vision = [self._vision()] if self.batch.tiles else []
        seen = vision[0].outputs if vision else ()
        prelude = self._prelude(visual_tokens=seen[:1])
        drive = self._drive(prelude.outputs + seen[1:])
        core = list(self._core(drive.outputs))
        return [*vision, prelude, drive, *core, *self._coda(core[-1].outputs)]

    def _vision(self) -> Segment:
        batch, costs, per_tile = self.batch, self.costs, self.costs.vision.tokens_per_tile
        cued = {
            kind: sum(len(cue.tiles) for cue in batch.cues if cue.trains == kind) for kind in (False, True)
        }
        cues = [
            Value(CUE_NAMES[kind], tiles * per_tile, self.trains and kind)
            for kind, tiles in cued.items()
            if tiles
        ]
        outputs = (Value("visual_tokens", batch.tiles * per_tile, self.trains), *cues)
        encoder = batch.tiles * costs.encoder_per_tile
        forward = encoder + costs.merger_per_tile * (batch.tiles + sum(cued.values()))
        backward = encoder * costs.encoder_backward + 2 * costs.merger_per_tile * (batch.tiles + cued[True])
        kept = self.trains * batch.tiles * self.activations.per_tile
        cost = Cost(self.trains * backward / forward, whole_flop=forward, kept=kept)
        return Segment("vision", self.index, self.placement.vision, (), outputs, cost)

    def _prelude(self, visual_tokens: tuple[Value, ...]) -> Segment:
        embedded = Value("embedded", self.batch.tokens, self.trains)
        cost = self._block_cost(self.costs.backbone.prelude_blocks, len(self.batch.members), self.trains)
        return Segment("prelude", self.index, self.placement.prelude, visual_tokens, (embedded,), cost)

    def _drive(self, inputs: tuple[Value, ...]) -> Segment:
        flop = self.costs.drive(sum(value.rows for value in inputs))
        cost = Cost(self.trains * self.costs.adapter_backward, whole_flop=flop)
        outputs = tuple(replace(value) for value in inputs)
        return Segment("drive", self.index, self.placement.core[0].stage, inputs, outputs, cost)

    def _core(self, drives: tuple[Value, ...]) -> Iterator[Segment]:
        core, has_rule = self.placement.core, bool(self.activations.config.model.rule)
        passed: tuple[Value, ...] = ()
        for round in range(self.batch.rounds):
            samples, gradient = self.batch.active(round), self.trains and self.batch.carries_gradient(round)
            tokens = self.batch.bounds[samples]
            # A rule needs the state where the iteration ends, which on a ring is another stage.
            needs_gradient = any(value.needs_gradient for value in passed)
            for_rule = (Value("state", tokens, needs_gradient),) if has_rule and len(core) > 1 else ()
            for span in core:
                inputs, cost = passed, self._block_cost(len(span.blocks), samples, gradient)
                passed = (Value("state" if span is core[-1] else "midway", tokens, gradient),)
                outputs: tuple[Value, ...] = passed
                if span is core[0]:
                    kept = cost.kept + gradient * tokens * self.activations.per_round_token
                    cost = cost._replace(whole_flop=self.costs.entry(tokens), kept=kept)
                    inputs, outputs = inputs + drives, outputs + for_rule
                elif span is core[-1]:
                    inputs += for_rule
                yield Segment("core", self.index, span.stage, inputs, outputs, cost, span.blocks, round)

    def _coda(self, state: tuple[Value, ...]) -> Iterator[Segment]:
        for stage, blocks in self.placement.coda:
            inputs, cost = state, self._block_cost(len(blocks), len(self.batch.members), self.trains)
            state = (Value("state", self.batch.tokens, self.trains),)
            if blocks.stop == self.costs.backbone.coda_blocks:
                state = (Value("loss", 0, self.trains),)
                cost = cost._replace(split_flop=cost.split_flop + self.costs.head(self.batch.supervised))
            yield Segment("coda", self.index, stage, inputs, state, cost, blocks)

    def _block_cost(self, blocks: int, samples: int, gradient: bool) -> Cost:
        """Of the first `samples` passing so many blocks."""
        costs, tokens = self.costs, self.batch.bounds[samples]
        flop = blocks * costs.block(tokens, sum(member.tokens**2 for member in self.batch.members[:samples]))
        # On a ring, a segment's output is not the next one's input too.
        per_token = blocks * self.activations.per_block_token + self.activations.state * (
            self.placement.stages > 1
        )
        kept = gradient * tokens * per_token
        backward = gradient * (costs.backward + self.activations.recomputed_share)
        return Cost(backward, flop, block_tokens=blocks * tokens, kept=kept)
