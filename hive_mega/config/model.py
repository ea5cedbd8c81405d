"""The model's shape: all that a checkpoint needs to rebuild it."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from hive_mega.config.base import Settings
from hive_mega.config.depth import PAPER_DEPTH, Depth

HUGINN = "tomg-group-umd/huginn-0125"  # The defaults are its shape.
Blocks = Annotated[PositiveInt, Field(le=256)]
OuterBlocks = Annotated[NonNegativeInt, Field(le=256)]
LLAMA_ONLY = ("key_heads", "head_width", "biases", "qk_norm", "tied", "rope_scaling")


class RopeScaling(Settings):
    kind: Literal["linear", "llama3", "yarn"] = Field("linear", description="Which frequencies are slowed.")
    factor: PositiveFloat = Field(1.0, description="By how much.")
    context: PositiveInt = Field(4096, description="The length that it was first trained at.")
    turns: tuple[PositiveFloat, PositiveFloat] = Field(
        (1.0, 32.0), description="Turns within that length below which all is slowed, and above which none."
    )
    gain: PositiveFloat = Field(1.0, description="Scales queries and keys.")

    @model_validator(mode="after")
    def _turns_rise(self) -> Self:
        if self.turns[0] >= self.turns[1]:
            raise ValueError("turns must rise")
        return self


class BackboneConfig(Settings):
    """The language model as a prelude, a core and a coda. The defaults are Huginn-0125's."""

    family: Literal["huginn", "llama"] = Field("huginn", description="The kind of block; Qwen's is llama.")
    width: PositiveInt = Field(5280, description="Hidden width.")
    heads: PositiveInt = Field(55, description="Attention heads.")
    key_heads: PositiveInt | None = Field(None, description="Key and value heads; none is one for each head.")
    head_width: PositiveInt | None = Field(None, description="Width of a head; none is width / heads.")
    mlp_width: PositiveInt = Field(17920, description="Width inside the gated MLP.")
    prelude_blocks: OuterBlocks = Field(2, description="Blocks before the loop.")
    core_blocks: Blocks = Field(4, description="Blocks inside the loop.")
    coda_blocks: OuterBlocks = Field(2, description="Blocks after the loop.")
    biases: tuple[Literal["qkv", "attention", "mlp"], ...] = Field(
        (), description="Where there are biases: attention's input and its output, and the MLP."
    )
    qk_norm: bool = Field(False, description="Whether each head's queries and keys are normed.")
    tied: bool = Field(True, description="Whether the embedding is the head too.")
    vocab_size: PositiveInt | None = Field(None, description="Embedding rows; none fits the tokenizer.")
    context: PositiveInt = Field(4096, le=2**20, description="Longest sequence.")
    rope_base: PositiveFloat = Field(50000.0, description="Base of the rotary frequencies.")
    rope_scaling: RopeScaling = RopeScaling()
    norm_eps: PositiveFloat = Field(1e-6, description="Epsilon of RMSNorm.")

    @property
    def blocks(self) -> int:
        return self.prelude_blocks + self.core_blocks + self.coda_blocks

    @property
    def head_dim(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def kv_heads(self) -> int:
        return self.key_heads or self.heads

    @property
    def vocab_rows(self) -> int:
        assert self.vocab_size is not None, "the vocabulary is sized before a model is built"
        return self.vocab_size

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        for name in LLAMA_ONLY if self.family == "huginn" else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"Huginn has no choice of {name}; that needs family=llama")
        if not self.head_width and self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} does not split into {self.heads} heads of even size")
        if self.head_dim % 2:
            raise ValueError(f"head_width {self.head_dim} is odd, and rotary positions turn pairs")
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads do not split into groups for {self.kv_heads} key heads")
        return self


class VisionConfig(Settings):
    """The timm encoder and the blocks whose outputs become cues."""

    family: Literal["hive", "smolvlm", "internvl"] = Field(
        "hive", description="Whose projector, tiling and image tokens; a VLM as model.init sets it."
    )
    encoder: str = Field("vit_intern300m_patch14_448", description="A timm ViT architecture.")
    tile_size: PositiveInt = Field(448, description="Side of a tile in pixels.")
    patch_size: PositiveInt = Field(14, description="Side of a patch in pixels.")
    merge: PositiveInt = Field(2, description="Patches along a visual token's side.")
    width: PositiveInt = Field(1024, description="The encoder's width.")
    heads: PositiveInt = Field(16, description="The encoder's attention heads.")
    blocks: Blocks = Field(24, description="The encoder's blocks.")
    mlp_width: PositiveInt | None = Field(
        None, description="Width inside its MLP; none is the architecture's."
    )
    activation: Literal["gelu", "gelu_tanh"] | None = Field(
        None, description="Of its MLP; none is the architecture's."
    )
    norm: Literal["layer", "rms"] | None = Field(
        None, description="Of its blocks; none is the architecture's."
    )
    norm_eps: PositiveFloat = Field(1e-6, description="Epsilon of that norm and of the final one.")
    qkv_bias: bool | None = Field(
        None, description="Whether queries, keys and values have biases; none is as the architecture has it."
    )
    qk_norm: bool = Field(False, description="An RMSNorm of queries and of keys, across all heads.")
    final_norm: bool = Field(False, description="A LayerNorm between the last block and the projector.")
    taps: tuple[PositiveInt, ...] = Field(
        (6, 12, 18, 24), description="Blocks, from 1, that feed cues, in order; [] is the ablation without."
    )
    cues: Literal["once", "persistent"] = Field(
        "once", description="Whether a cue enters one iteration, as in the paper, or that and all later ones."
    )
    mean: tuple[float, float, float] = Field(
        (0.485, 0.456, 0.406), description="Mean of each colour channel."
    )
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = Field(
        (0.229, 0.224, 0.225), description="Deviation of each colour channel."
    )

    @property
    def cues_persist(self) -> bool:
        return self.cues == "persistent"

    @property
    def tokens_per_side(self) -> int:
        return self.tile_size // (self.patch_size * self.merge)

    @property
    def tokens_per_tile(self) -> int:
        return self.tokens_per_side**2

    @property
    def joined_width(self) -> int:
        """Of one token's patches, side by side."""
        return self.merge**2 * self.width

    @property
    def mlp_ratio(self) -> float:
        """For estimates, in which timm's architectures count as the usual ViT."""
        return self.mlp_width / self.width if self.mlp_width else 4

    @property
    def block_elements(self) -> float:
        return (4 + 2 * self.mlp_ratio) * self.width**2

    def merger_hidden_width(self, width: int) -> int | None:
        """Between the two layers of the projector, or of a merger, into that width. SmolVLM's has one."""
        return {"hive": self.joined_width, "internvl": width, "smolvlm": None}[self.family]

    def merger_elements(self, width: int) -> int:
        hidden = self.merger_hidden_width(width)
        return hidden * (self.joined_width + width) if hidden else self.joined_width * width

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        # SmolVLM's larger encoder has 27 patches of 14 px in a tile of 384, and never sees the rest.
        unseen = self.tile_size % self.patch_size if self.family == "smolvlm" else 0
        if not self.tokens_per_side or self.tile_size % (self.patch_size * self.merge) != unseen:
            raise ValueError(
                f"tile_size {self.tile_size} does not split into tokens of {self.merge} x {self.merge} "
                f"patches of {self.patch_size} px"
            )
        if self.width % self.heads:
            raise ValueError(f"width {self.width} does not split into {self.heads} heads")
        if any(tap > self.blocks for tap in self.taps):
            raise ValueError(f"taps {list(self.taps)} go past the encoder's {self.blocks} blocks")
        if self.norm_eps != VisionConfig.model_fields["norm_eps"].default and not (
            self.norm or self.final_norm
        ):
            raise ValueError("norm_eps would have no effect without norm or final_norm")
        return self


def spread_taps(blocks: int, count: int = 4) -> tuple[int, ...]:
    """Evenly over an encoder, up to its last block."""
    return tuple(sorted({math.ceil(blocks * step / count) for step in range(1, count + 1)}))


def cue_taps(depth: int, taps: int) -> range:
    """The tap of each first iteration. A loop too short for all of them spreads over them evenly."""
    stride = max(1, taps // depth)
    return range(0, min(depth, taps) * stride, stride)


class ModelConfig(Settings):
    backbone: BackboneConfig = BackboneConfig()
    vision: VisionConfig | None = VisionConfig()
    image_token: int | None = None
    rule: str | None = Field(None, exclude_if=lambda name: name is None)  # Stored only if there is one.
    depth: Depth = PAPER_DEPTH  # That it trained at, and so the default for inference.
