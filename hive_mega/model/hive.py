"""HIVE: Huginn's prelude, looped core and coda, with visual cues added to the first iterations."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from hive_mega.config import MAX_DEPTH, ModelConfig, cue_taps
from hive_mega.errors import UserError
from hive_mega.model.blocks import Block, Blocks, Context, DenseContext, rotation_at
from hive_mega.model.vision import VisionTower
from hive_mega.model.vocabulary import Vocabulary
from hive_mega.model.weights import WHOLE, Weights, check_weights, truncated_normal


@dataclass(frozen=True)
class HiveOutput:
    logits: Tensor
    state: Tensor


class HiveModel(nn.Module):
    """`forward` is the definition. Training and generation compose the same pieces in faster orders."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        backbone, width = config.backbone, config.backbone.width
        self.vision = VisionTower(config.vision, width) if config.vision else None
        self.vocabulary = Vocabulary(backbone.vocab_rows, width)
        self.prelude = Blocks(Block(backbone) for _ in range(backbone.prelude_blocks))
        # Huginn's adapter over concat(s, e), as two halves: the product with e is the same in each iteration.
        self.adapter_state = nn.Linear(width, width, bias=False)
        self.adapter_input = nn.Linear(width, width, bias=False)
        self.core = Blocks(Block(backbone) for _ in range(backbone.core_blocks))
        self.coda = Blocks(Block(backbone) for _ in range(backbone.coda_blocks))
        self.final_norm = nn.RMSNorm(width, backbone.norm_eps)

    @classmethod
    def from_pretrained(
        cls, source: str | Path, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> Self:
        """Open a run, a checkpoint, an export, or a Huginn folder or hub name."""
        from hive_mega.checkpoint.pretrained import open_for_inference  # It builds on this module.

        pretrained = open_for_inference(source)
        return cls.from_weights(pretrained.config, pretrained.weights, dtype, device)

    @classmethod
    def from_weights(
        cls,
        config: ModelConfig,
        weights: Weights,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> Self:
        model = cls.on_meta(config)
        check_weights(weights, model)
        state = {name: weights[name].read(WHOLE).to(device, dtype, copy=True) for name in model.state_dict()}
        model.load_state_dict(state, assign=True)
        return model

    @classmethod
    def on_meta(cls, config: ModelConfig) -> Self:
        """The model's structure, with no memory behind it."""
        with torch.device("meta"):
            return cls(config)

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
        context = DenseContext(rotation_at(positions, self.config.backbone))
        visual_tokens, cues = None, []
        if tiles is not None and len(tiles):
            assert self.vision is not None and self.config.image_token is not None, "this model cannot see"
            if image_rows is None:
                image_rows = (input_ids == self.config.image_token).flatten().nonzero()[:, 0]
            visual_tokens, patches = self.vision(tiles)
            cues = [self.vision.mergers[tap](patches[tap]) for tap in cue_taps(depth, len(patches))]

        embedded = self.prelude(self.embed(input_ids, image_rows, visual_tokens), context)
        state = self.draw_state(input_ids.shape) if initial_state is None else initial_state
        for iteration in range(depth):
            with torch.set_grad_enabled(torch.is_grad_enabled() and iteration >= depth - grad_window):
                cued = embedded
                if image_rows is not None and iteration < len(cues):
                    cued = embedded.flatten(0, 1).index_add(0, image_rows, cues[iteration]).view_as(embedded)
                state = self.core(self.adapter_state(state) + self.adapter_input(cued), context)
        hidden = self.read_out(state, context)
        scored = hidden if scored_rows is None else hidden.flatten(0, 1)[scored_rows]
        return HiveOutput(self.vocabulary.logits(scored), state)

    def embed(self, input_ids: Tensor, image_rows: Tensor | None, visual_tokens: Tensor | None) -> Tensor:
        """The prelude's input. `image_rows` index the flattened tokens."""
        x = self.vocabulary.embed(input_ids) * self.config.backbone.width**0.5
        if image_rows is None or visual_tokens is None:
            return x
        return x.flatten(0, -2).index_copy(0, image_rows, visual_tokens).view_as(x)

    def read_out(self, state: Tensor, context: Context) -> Tensor:
        """The last state, to what the vocabulary scores."""
        return self.final_norm(self.coda(self.final_norm(state), context))

    def draw_state(self, tokens: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
        """A random s_0 of shape (*tokens, width)."""
        backbone, like = self.config.backbone, self.adapter_state.weight
        std = backbone.width**0.5 * backbone.init_std
        return truncated_normal((*tokens, backbone.width), std, like.device, generator).to(like.dtype)
