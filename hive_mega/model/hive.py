"""HIVE: a backbone's prelude, looped core and coda, with visual cues added to the first iterations."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, repeat
from pathlib import Path
from typing import NamedTuple, Self

import torch
from more_itertools import repeat_last, take
from torch import Tensor, nn

from hive_mega.config import MAX_DEPTH, ModelConfig, cue_taps
from hive_mega.config.anatomy import Part
from hive_mega.errors import UserError
from hive_mega.model.backbones import backbone_of
from hive_mega.model.contexts import Contexts, DenseContext
from hive_mega.model.rules import check_rule, check_rule_weights, find_rule
from hive_mega.model.traits import Traits, declared_traits
from hive_mega.model.vision import VisionTower
from hive_mega.model.vocabulary import Vocabulary
from hive_mega.model.weights import WHOLE, Weights, check_weights, shapes_of, truncated_normal

# The other children are named as their parts are.
PART_OF_CHILD: dict[str, Part] = {"adapter_input": "drive", "adapter_state": "entry", "final_norm": "norm"}
# Any training moves one of these.
TELLING_WEIGHTS = (
    "final_norm.weight",
    "adapter_state.weight",
    "adapter_state.proj.weight",
    "vision.projector.proj.weight",
    "core.0.attn.qkv.weight",  # Under LoRA at depth 1, a Llama moves only its blocks.
    "core.0.attn.qkv.lora.b",
)


@dataclass(frozen=True)
class HiveOutput:
    logits: Tensor
    state: Tensor


class Placed(NamedTuple):
    """Values for some of the tokens. `rows` index the flattened tokens."""

    rows: Tensor
    values: Tensor

    def like(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Under autocast, the values and the tokens differ in type."""
        return self.rows, self.values.to(x.dtype)


class Stack(nn.ModuleList):
    def forward(self, x: Tensor, contexts: Contexts, blocks: range | None = None) -> Tensor:
        for index, context in zip(blocks or range(len(self)), contexts, strict=False):
            x = self[index](x, context)
        return x

    def ends_with(self, blocks: range | None) -> bool:
        return blocks is None or blocks.stop == len(self)


class HiveModel(nn.Module):
    """Its four steps are the definition: `embed`, `drive`, `iterate` and `read_out`.

    `forward`, training and generation all call them. They differ in order, and in their contexts.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.backbone = config, backbone_of(config.backbone)
        shape, backbone = config.backbone, self.backbone
        self.vision = VisionTower(config.vision, shape.width) if config.vision else None
        self.vocabulary = Vocabulary(shape.vocab_rows, shape.width)
        self.prelude = Stack(backbone.block() for _ in range(shape.prelude_blocks))
        self.adapter_state, self.adapter_input = backbone.adapter()
        self.core = Stack(backbone.block() for _ in range(shape.core_blocks))
        self.rule = find_rule(config.rule)(shape.width) if config.rule else None
        self.coda = Stack(backbone.block() for _ in range(shape.coda_blocks))
        self.final_norm = backbone.final_norm()
        self.head = None if shape.tied else Vocabulary(shape.vocab_rows, shape.width)

    @property
    def scorer(self) -> Vocabulary:
        return self.head or self.vocabulary

    def embed(self, input_ids: Tensor, visual_tokens: Placed | None, contexts: Contexts) -> Tensor:
        """Tokens to e."""
        if (image := self.config.image_token) and image >= self.config.backbone.vocab_rows:
            input_ids = input_ids.where(input_ids != image, 0)  # A text model has no row for it.
        x = self.vocabulary.embed(input_ids) * self.backbone.embedding_scale
        if visual_tokens:
            x.flatten(0, -2).index_copy_(0, *visual_tokens.like(x))
        return self.prelude(x, contexts)

    def drive(self, x: Tensor) -> Tensor:
        """What e, or a cue, adds to the core's input. It is linear, so each passes it once and alone."""
        return self.adapter_input(x)

    def cues_by_iteration(self, cues: Iterable[Tensor]) -> Iterator[Tensor]:
        """What the iterations take in turn, of cues in the order in which they enter. It may not end."""
        persist = self.config.vision and self.config.vision.cues_persist
        return repeat_last(accumulate(cues)) if persist else iter(cues)

    def iterate(
        self,
        state: Tensor,
        drive: Tensor,
        cues: Iterable[Placed],
        contexts: Contexts,
        blocks: range | None = None,
        midway: Tensor | None = None,
    ) -> Tensor:
        """One state to the next. A pipeline stage runs its `blocks`, from the `midway` it is sent.

        Only the first stage has `drive` and `cues`; the last has `state` too, if there is a rule.
        """
        x = midway
        if x is None:
            x = self.adapter_state(state) + drive
            for cue in cues:
                x.flatten(0, -2).index_add_(0, *cue.like(x))
        x = self.core(x, contexts, blocks)
        if self.rule is not None and self.core.ends_with(blocks):
            x = self.rule(state.flatten(0, -2), x.flatten(0, -2)).to(x.dtype).reshape_as(x)
        return x

    def read_out(
        self, x: Tensor, contexts: Contexts, rows: Tensor | None = None, blocks: range | None = None
    ) -> Tensor:
        """The last state to what the vocabulary scores, at `rows` or all. A stage runs its `blocks`."""
        if self.backbone.norms_state and not (blocks and blocks.start):
            x = self.final_norm(x)
        x = self.coda(x, contexts, blocks)
        if not self.coda.ends_with(blocks):
            return x
        return self.final_norm(x if rows is None else x.flatten(0, -2)[rows])

    def felt(self, state: Tensor) -> Tensor:
        """What must stop moving for the loop to have settled.

        A looped parent's state is mostly what the parent computes anyway, so there only its feedback counts.
        """
        return self.adapter_state(state) if self.backbone.starts_unlooped else state

    def draw_state(self, tokens: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        """An s_0 of shape (*tokens, width)."""
        shape, like = (*tokens, self.config.backbone.width), next(self.adapter_state.parameters())
        return truncated_normal(shape, self.backbone.state_std, like.device, generator).to(like.dtype)

    def forward(
        self,
        input_ids: Tensor,
        depth: int | None = None,
        initial_state: Tensor | None = None,
        tiles: Tensor | None = None,
        grad_window: int = 8,
        image_rows: Tensor | None = None,
        scored_rows: Tensor | None = None,
    ) -> HiveOutput:
        """input_ids: (rows, tokens), padded on the right. tiles: uint8 (tiles, 3, side, side), in order.

        The last two index the flattened tokens. `image_rows` spares a GPU the search for the image tokens,
        and `scored_rows` limits the logits to those tokens.
        """
        depth = self.config.depth if depth is None else depth
        if not 1 <= depth <= MAX_DEPTH:
            raise UserError(f"depth={depth}: it must be from 1 to {MAX_DEPTH}")
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        contexts = repeat(DenseContext(self.backbone.rotation(positions)))
        visual_tokens, cues = None, []
        if tiles is not None and len(tiles):
            assert self.vision is not None and self.config.image_token is not None, "this model cannot see"
            if image_rows is None:
                image_rows = (input_ids == self.config.image_token).flatten().nonzero()[:, 0]
            tokens, patches = self.vision(tiles)
            visual_tokens = Placed(image_rows, tokens)
            merged = (self.vision.mergers[tap](patches[tap]) for tap in cue_taps(depth, len(patches)))
            cues = [
                Placed(image_rows, cue)
                for cue in take(depth, self.cues_by_iteration(map(self.drive, merged)))
            ]

        drive = self.drive(self.embed(input_ids, visual_tokens, contexts))
        state = self.draw_state(input_ids.shape) if initial_state is None else initial_state
        for iteration in range(depth):
            with torch.set_grad_enabled(torch.is_grad_enabled() and iteration >= depth - grad_window):
                state = self.iterate(state, drive, cues[iteration : iteration + 1], contexts)
        return HiveOutput(self.scorer.logits(self.read_out(state, contexts, scored_rows)), state)

    def parts(self) -> dict[Part, nn.Module]:
        return {_part(name): child for name, child in self.named_children()}

    def traits(self) -> dict[str, Traits]:
        """Of each weight, by its name."""
        return {
            name: traits
            for prefix, child in self.named_children()
            for name, traits in declared_traits(child, prefix, _part(prefix))
        }

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        *,
        prelude_blocks: int | None = None,
        core_blocks: int | None = None,
        coda_blocks: int | None = None,
    ) -> Self:
        """Open a run, a checkpoint, an export, Huginn, or a parent, whose layers the last three divide."""
        from hive_mega.checkpoint.pretrained import open_for_inference  # It builds on this module.

        pretrained = open_for_inference(source)
        blocks = {"prelude_blocks": prelude_blocks, "core_blocks": core_blocks, "coda_blocks": coda_blocks}
        if chosen := {key: count for key, count in blocks.items() if count is not None}:
            pretrained = pretrained.looped(chosen)
        return cls.from_weights(pretrained.config, pretrained.weights, dtype, device)

    @classmethod
    def from_weights(
        cls,
        config: ModelConfig,
        weights: Weights,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> Self:
        model = cls.fitting(config, weights)
        state = {name: weights[name].read(WHOLE).to(device, dtype, copy=True) for name in model.state_dict()}
        model.load_state_dict(state, assign=True)
        return model

    @classmethod
    def fitting(cls, config: ModelConfig, weights: Weights) -> Self:
        """As `on_meta`, if these are all its weights."""
        check_rule(config.rule, config.backbone.width)
        model = cls.on_meta(config)
        check_rule_weights(shapes_of(model.state_dict()), shapes_of(weights))
        check_weights(weights, model)
        return model

    @classmethod
    def on_meta(cls, config: ModelConfig) -> Self:
        """The model's structure, with no memory behind it."""
        with torch.device("meta"):
            return cls(config)


def _part(child: str) -> Part:
    return PART_OF_CHILD.get(child, child)  # type: ignore[arg-type]
