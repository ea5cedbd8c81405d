"""What a VLM's config.json and image processor say of its vision side, with transformers' defaults.

Each class admits only what we implement. Keys that transformers' models do not read are passed over.
"""

import math
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt
from timm.data import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    IMAGENET_INCEPTION_MEAN,
    IMAGENET_INCEPTION_STD,
    OPENAI_CLIP_MEAN,
    OPENAI_CLIP_STD,
)

ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


def _only(implemented: float) -> AfterValidator:
    def check(value: float) -> float:
        if not math.isclose(value, implemented, rel_tol=1e-6):
            raise ValueError(f"input should be {implemented:g}")
        return value

    return AfterValidator(check)


def _side(size: Any) -> Any:
    if not isinstance(size, list | tuple):
        return size
    if len(size) != 2 or size[0] != size[1]:
        raise ValueError("input should be a square")
    return size[0]


def _one_over_whole(ratio: float) -> float:
    if not math.isclose(1 / ratio, round(1 / ratio)):
        raise ValueError("input should be 1 over a whole number")
    return ratio


Dropout = Annotated[float, _only(0)]
Side = Annotated[PositiveInt, BeforeValidator(_side)]
EachChannel = BeforeValidator(lambda value: (value,) * 3 if isinstance(value, int | float) else value)
Activation = Literal["gelu", "gelu_pytorch_tanh", "gelu_new"]


class Pixels(BaseModel):
    """Of the image processor. Its tiling is the data's business."""

    image_mean: Annotated[tuple[float, float, float], EachChannel]
    image_std: Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], EachChannel]
    do_normalize: Literal[True] = True
    do_rescale: Literal[True] = True
    rescale_factor: Annotated[float, _only(1 / 255)] = 1 / 255


class Encoder(BaseModel):
    """The defaults are SmolVLM's."""

    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    image_size: Side = 224
    patch_size: Side = 32
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6
    num_channels: Literal[3] = 3
    attention_dropout: Dropout = 0

    def ours(self) -> dict[str, Any]:
        return {
            "encoder": "vit_base_patch16_siglip_512",
            "tile_size": self.image_size,
            "patch_size": self.patch_size,
            "width": self.hidden_size,
            "heads": self.num_attention_heads,
            "blocks": self.num_hidden_layers,
            "mlp_width": self.intermediate_size,
            "activation": ACTIVATIONS[self.hidden_act],
            "norm": "layer",
            "norm_eps": self.layer_norm_eps,
            "qkv_bias": True,
            "final_norm": True,
        }


class InternEncoder(Encoder):
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_hidden_layers: PositiveInt = 24
    image_size: Side = 448
    patch_size: Side = 14
    hidden_act: Activation = "gelu"
    norm_type: Literal["layer_norm", "rms_norm"] = "layer_norm"
    attention_bias: bool = False
    use_qk_norm: bool = False
    use_mean_pooling: bool = True  # All that it decides is that there is no final norm.
    use_mask_token: Literal[False] = False
    use_absolute_position_embeddings: Literal[True] = True
    hidden_dropout_prob: Dropout = 0
    projection_dropout: Dropout = 0

    def ours(self) -> dict[str, Any]:
        return super().ours() | {
            "encoder": "vit_intern300m_patch14_448",
            "norm": self.norm_type.removesuffix("_norm"),
            "qkv_bias": self.attention_bias,
            "qk_norm": self.use_qk_norm,
            "final_norm": not self.use_mean_pooling,
        }


class Vlm(BaseModel):
    language_model: ClassVar[str]  # Where text_config names none.
    usual_pixels: ClassVar[Pixels]  # Of the published models, for a folder without an image processor.
    default_pixels: ClassVar[Pixels]  # Of the image processor's class, for what its file leaves out.

    image_token_id: NonNegativeInt

    def ours(self) -> dict[str, Any]:
        """Fields of a `VisionConfig`."""
        raise NotImplementedError


class SmolVlm(Vlm):
    language_model = "llama"
    usual_pixels = default_pixels = Pixels(
        image_mean=IMAGENET_INCEPTION_MEAN, image_std=IMAGENET_INCEPTION_STD
    )

    vision_config: Encoder = Encoder()
    image_token_id: NonNegativeInt = 128257
    scale_factor: PositiveInt = 2

    def ours(self) -> dict[str, Any]:
        return self.vision_config.ours() | {"family": "smolvlm", "merge": self.scale_factor}


class InternVl(Vlm):
    language_model = "qwen2"
    usual_pixels = Pixels(image_mean=IMAGENET_DEFAULT_MEAN, image_std=IMAGENET_DEFAULT_STD)
    default_pixels = Pixels(image_mean=OPENAI_CLIP_MEAN, image_std=OPENAI_CLIP_STD)

    vision_config: InternEncoder = InternEncoder()
    image_token_id: NonNegativeInt = 151667
    downsample_ratio: Annotated[PositiveFloat, AfterValidator(_one_over_whole)] = 0.5
    projector_hidden_act: Literal["gelu"] = "gelu"
    vision_feature_layer: Literal[-1] = -1
    vision_feature_select_strategy: Literal["default"] = "default"

    def ours(self) -> dict[str, Any]:
        return self.vision_config.ours() | {"family": "internvl", "merge": round(1 / self.downsample_ratio)}
