"""What each segment computes: the model's steps, on packed samples of different depths."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any

import torch
from more_itertools import map_reduce
from torch import Tensor

from hive_mega.kernels.attention import takes_flash
from hive_mega.model.contexts import Contexts, PackedContext
from hive_mega.model.hive import HiveModel, Placed
from hive_mega.model.vocabulary import score_in_chunks
from hive_mega.planning.micro_batch import Cue, MicroBatch
from hive_mega.planning.segments import CUE_NAMES, Segment
from hive_mega.train.packing import PackedTensors
from hive_mega.train.probes import Probe


@dataclass
class PackedPass:
    """One micro-batch on one rank."""

    model: HiveModel
    batch: MicroBatch
    tensors: PackedTensors
    dtype: torch.dtype
    longest: int  # A bound on any sample's length, fixed so that nothing recompiles.
    state_seed: Callable[[int], int]  # From a sample's slot.
    loss_weight: float
    probe: Probe
    # Filled by the coda: the sum of the tokens' losses, and how many answers are right throughout.
    scores: Tensor | None = field(default=None, init=False)

    def run(self, segment: Segment, inputs: list[Tensor]) -> Sequence[Tensor]:
        match segment.part:
            case "vision":
                return self._vision()
            case "prelude":
                visual_tokens = Placed(self.tensors.image_rows, inputs[0]) if inputs else None
                return [self.model.embed(self.tensors.input_ids, visual_tokens, self._contexts())]
            case "drive":
                return [
                    self._drive(x, value.needs_gradient)
                    for x, value in zip(inputs, segment.inputs, strict=True)
                ]
            case "core":
                named = {value.name: x for value, x in zip(segment.inputs, inputs, strict=True)}
                return self._iterate(segment, named)
            case "coda":
                x = self.model.read_out(inputs[0], self._contexts(), self.tensors.scored_rows, segment.blocks)
                return [self._loss(x) if self.model.coda.ends_with(segment.blocks) else x]

    def _contexts(self, round: int | None = None) -> Contexts:
        """For the samples that have joined the loop by that round, or for all."""
        samples = len(self.batch.members) if round is None else self.batch.active(round)
        rotation = self._rotation[: self.batch.bounds[samples]]
        return repeat(PackedContext(rotation.detach(), self._bounds[: samples + 1].detach(), self.longest))

    @cached_property
    def _rotation(self) -> Tensor:
        return self.model.backbone.rotation(self.tensors.positions)

    @cached_property
    def _bounds(self) -> Tensor:
        bounds, device = self.tensors.bounds, self.tensors.input_ids.device
        return bounds.to(device, non_blocking=True) if takes_flash(device, self.dtype) else bounds

    def _cues(self, trained: bool) -> list[Cue]:
        return [cue for cue in self.batch.cues if cue.trains == trained]

    def _vision(self) -> list[Tensor]:
        vision = self.model.vision
        assert vision is not None
        visual_tokens, patches = vision(self.tensors.tiles)
        outputs = [visual_tokens]
        for trained in (False, True):
            with torch.set_grad_enabled(trained and torch.is_grad_enabled()):
                merged = dict(self._merged(self._cues(trained), patches))
                outputs += [torch.cat(self._as_taken(merged))] if merged else []
        return outputs

    def _merged(self, cues: list[Cue], patches: Sequence[Tensor]) -> Iterator[tuple[Cue, Tensor]]:
        vision = self.model.vision
        assert vision is not None
        for tap, own in map_reduce(cues, lambda cue: cue.tap).items():
            merged = vision.mergers[tap](
                torch.cat([patches[tap][cue.tiles.start : cue.tiles.stop] for cue in own])
            )
            sizes = [len(cue.tiles) * vision.config.tokens_per_tile for cue in own]
            yield from zip(own, self.probe.cue(tap, merged).split(sizes), strict=True)

    def _as_taken(self, merged: dict[Cue, Tensor]) -> list[Tensor]:
        """In the same order, what each cue's round takes."""
        taken: dict[Cue, Tensor] = {}
        for own in map_reduce(merged, lambda cue: cue.tiles).values():
            taken |= zip(own, self.model.cues_by_iteration(merged[cue] for cue in own), strict=False)
        return [taken[cue] for cue in merged]

    def _drive(self, x: Tensor, needs_gradient: bool) -> Tensor:
        with torch.set_grad_enabled(needs_gradient):
            return self.model.drive(x)

    def _iterate(self, segment: Segment, inputs: Any) -> list[Tensor]:
        """`inputs` has, by name, only what this stage's share of the iteration reads."""
        round, state, drive, cues = segment.round, inputs.get("state"), inputs.get("embedded"), []
        if segment.blocks.start == 0:
            state = self.probe.state(self.batch, round, self._joined(state, round))
            drive, cues = drive[: len(state)], list(self._entering_cues(round, inputs))
        x = self.model.iterate(
            state, drive, cues, self._contexts(round), segment.blocks, inputs.get("midway")
        )
        return [x, state][: len(segment.outputs)]

    def _joined(self, state: Tensor | None, round: int) -> Tensor:
        """With s_0 of the samples that join the loop in this round."""
        batch, device, states = self.batch, self.tensors.input_ids.device, [] if state is None else [state]
        for member in batch.members[batch.active(round - 1) : batch.active(round)]:
            generator = torch.Generator(device).manual_seed(self.state_seed(member.slot))
            states.append(self.model.draw_state((member.tokens,), generator))
        return torch.cat(states) if len(states) > 1 else states[0]

    def _entering_cues(self, round: int, inputs: dict[str, Tensor]) -> Iterator[Placed]:
        for trained in (False, True):
            first, runs = 0, list[tuple[int, int, int]]()  # In tiles: the start there and here, and how many.
            for cue in self._cues(trained):
                if cue.round <= round <= cue.last_round:
                    start, count = cue.tiles.start, len(cue.tiles)
                    # Most rounds take the last cue of every depth, and those lie side by side.
                    if runs and (first - runs[-1][0], start - runs[-1][1]) == (runs[-1][2],) * 2:
                        runs[-1] = (*runs[-1][:2], runs[-1][2] + count)
                    else:
                        runs.append((first, start, count))
                first += len(cue.tiles)
            for source, target, count in runs:
                size = len(self.tensors.image_rows) // self.batch.tiles
                rows = self.tensors.image_rows.narrow(0, target * size, count * size)
                yield Placed(rows, inputs[CUE_NAMES[trained]].narrow(0, source * size, count * size))

    def _loss(self, hidden: Tensor) -> Tensor:
        tensors = self.tensors
        self.probe.scored(self.batch, hidden)
        losses, right = score_in_chunks(self.model.scorer, hidden, tensors.targets)
        mistakes = losses.new_zeros(len(self.batch.members)).index_add_(
            0, tensors.scored_samples, (~right).float()
        )
        self.scores = torch.stack([losses.detach().sum(), (mistakes == 0).sum()])
        return losses.sum() * self.loss_weight
