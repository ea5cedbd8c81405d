"""The vision encoder: one of timm's ViTs, in the shape and with the layers that the settings give it."""

from functools import partial

import timm
from torch import Tensor, nn

from hive_mega.config import VisionConfig
from hive_mega.errors import UserError

ACTIVATIONS = {"gelu": nn.GELU, "gelu_tanh": partial(nn.GELU, approximate="tanh")}
NORMS = {"layer": nn.LayerNorm, "rms": nn.RMSNorm}
QK_NORM_EPS = 1e-6  # InternVL's, whatever its other norms have.


class NormAcrossHeads(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """(tiles, heads, patches, head width)"""
        by_patch = x.transpose(1, 2)
        return super().forward(by_patch.flatten(2)).view_as(by_patch).transpose(1, 2)


def create_encoder(config: VisionConfig) -> timm.models.VisionTransformer:
    if not timm.is_model(config.encoder):
        raise UserError(f"model.vision.encoder={config.encoder}: timm has no such architecture")
    try:
        encoder = timm.create_model(  # Where an argument is None, the architecture decides.
            config.encoder,
            img_size=config.tile_size,
            patch_size=config.patch_size,
            embed_dim=config.width,
            num_heads=config.heads,
            depth=config.blocks,
            num_classes=0,
            mlp_ratio=config.mlp_width and (config.mlp_width + 0.5) / config.width,  # timm rounds down.
            act_layer=config.activation and ACTIVATIONS[config.activation],
            norm_layer=config.norm and partial(NORMS[config.norm], eps=config.norm_eps),
            qkv_bias=config.qkv_bias,
        )
    except TypeError:
        encoder = None
    if not isinstance(encoder, timm.models.VisionTransformer):
        raise UserError(f"model.vision.encoder={config.encoder} is not one of timm's plain ViTs")
    encoder.patch_embed.register_forward_hook(_patch_by_patch)
    # Only the blocks' outputs are read, so what follows them would be dead weight.
    for name in ("norm", "fc_norm", "attn_pool"):
        setattr(encoder, name, nn.Identity())
    if config.final_norm:
        encoder.norm = nn.LayerNorm(config.width, config.norm_eps)
    for block in encoder.blocks if config.qk_norm else ():
        for name in ("attn.q_norm", "attn.k_norm"):
            block.set_submodule(name, NormAcrossHeads(config.width, QK_NORM_EPS))
    encoder.role = "encoder"  # type: ignore[assignment]
    return encoder


def _patch_by_patch(module: nn.Module, inputs: object, patches: Tensor) -> Tensor:
    """The convolution leaves them channel by channel. Without a class token, every block would keep that."""
    return patches.contiguous()
