"""What each segment computes: HiveModel.forward's function, on packed samples of different depths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hive_mega.kernels.attention import takes_flash
from hive_mega.model.blocks import PackedContext, rotation_at
from hive_mega.model.hive import HiveModel
from hive_mega.planning.micro_batch import Cue, MicroBatch
from hive_mega.planning.segments import CUE_NAMES, Segment
from hive_mega.train.packing import PackedTensors

LOGITS_PER_CHUNK = 2**26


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
    # Filled by the coda: the sum of the tokens' losses, and how many answers are right throughout.
    scores: Tensor | None = field(default=None, init=False)

    def run(self, segment: Segment, inputs: list[Tensor]) -> Sequence[Tensor]:
        match segment.part:
            case "vision":
                return self._vision()
            case "prelude":
                visual_tokens = inputs[0] if inputs else None
                embedded = self.model.embed(self.tensors.input_ids, self.tensors.image_rows, visual_tokens)
                return [self.model.prelude(embedded, self._context(len(self.batch.members)))]
            case "drive":
                return [
                    self._drive(x, value.needs_gradient)
                    for x, value in zip(inputs, segment.inputs, strict=True)
                ]
            case "core":
                named = {value.name: x for value, x in zip(segment.inputs, inputs, strict=True)}
                return [self._core(segment, named)]
            case "coda":
                return [self._coda(segment.blocks, *inputs)]

    def _context(self, samples: int) -> PackedContext:
        rotation = self._rotation[: self.batch.bounds[samples]]
        return PackedContext(rotation.detach(), self._bounds[: samples + 1].detach(), self.longest)

    @cached_property
    def _rotation(self) -> Tensor:
        return rotation_at(self.tensors.positions, self.model.config.backbone)

    @cached_property
    def _bounds(self) -> Tensor:
        bounds, device = self.tensors.bounds, self.tensors.input_ids.device
        return bounds.to(device, non_blocking=True) if takes_flash(device, self.dtype) else bounds

    def _cues(self, trained: bool) -> list[Cue]:
        return [cue for cue in self.batch.cues if cue.trains == trained]

    def _vision(self) -> list[Tensor]:
        vision = self.model.vision
        assert vision is not None
        tiles = self.tensors.tiles
        # A lone tile goes twice, since a size of one would be compiled apart.
        visual_tokens, patches = vision(tiles if len(tiles) > 1 else tiles.expand(2, -1, -1, -1))
        outputs = [visual_tokens[: len(self.tensors.image_rows)]]
        for trained in (False, True):
            with torch.set_grad_enabled(trained and torch.is_grad_enabled()):
                merged = [
                    vision.mergers[tap](
                        torch.cat([patches[tap][cue.tiles.start : cue.tiles.stop] for cue in cues])
                    )
                    for tap, cues in groupby(self._cues(trained), key=lambda cue: cue.tap)
                ]
                outputs += [torch.cat(merged)] if merged else []
        return outputs

    def _drive(self, x: Tensor, needs_gradient: bool) -> Tensor:
        """The adapter is linear, so e and each cue pass its input half once, and are added afterwards."""
        with torch.set_grad_enabled(needs_gradient):
            return self.model.adapter_input(x)

    def _core(self, segment: Segment, inputs: dict[str, Tensor]) -> Tensor:
        x = self._enter_round(segment.round, inputs) if segment.blocks.start == 0 else inputs["state"]
        context = self._context(self.batch.active(segment.round))
        for index in segment.blocks:
            x = self.model.core[index](x, context)
        return x

    def _enter_round(self, round: int, inputs: dict[str, Tensor]) -> Tensor:
        batch, device = self.batch, self.tensors.input_ids.device
        states = [inputs["state"]] if round else []
        for member in batch.members[batch.active(round - 1) : batch.active(round)]:
            generator = torch.Generator(device).manual_seed(self.state_seed(member.slot))
            states.append(self.model.draw_state((member.tokens,), generator))
        state = torch.cat(states) if len(states) > 1 else states[0]
        x = self.model.adapter_state(state) + inputs["embedded"][: len(state)]

        trained, first = batch.carries_gradient(round), 0
        for cue in self._cues(trained):
            per_tile = len(self.tensors.image_rows) // batch.tiles
            rows = self.tensors.image_rows[cue.tiles.start * per_tile : cue.tiles.stop * per_tile]
            if cue.round == round:
                x.index_add_(0, rows, inputs[CUE_NAMES[trained]][first : first + len(rows)])
            first += len(rows)
        return x

    def _coda(self, blocks: range, state: Tensor) -> Tensor:
        model, context = self.model, self._context(len(self.batch.members))
        x = model.final_norm(state) if blocks.start == 0 else state
        for index in blocks:
            x = model.coda[index](x, context)
        if blocks.stop < len(model.coda):
            return x
        return self._loss(model.final_norm(x[self.tensors.scored_rows]))

    def _loss(self, hidden: Tensor) -> Tensor:
        tensors, vocabulary = self.tensors, self.model.vocabulary
        rows = max(1, LOGITS_PER_CHUNK // len(vocabulary.weight))
        # Long answers are scored in chunks whose logits are not kept, but made again on the way back.
        score = (
            partial(checkpoint, vocabulary.score, use_reentrant=False)
            if len(hidden) > rows
            else vocabulary.score
        )
        chunks = [
            score(*chunk) for chunk in zip(hidden.split(rows), tensors.targets.split(rows), strict=True)
        ]
        losses, right = map(torch.cat, zip(*chunks, strict=True))
        mistakes = losses.new_zeros(len(self.batch.members)).index_add_(
            0, tensors.scored_samples, (~right).float()
        )
        self.scores = torch.stack([losses.detach().sum(), (mistakes == 0).sum()])
        return losses.sum() * self.loss_weight
