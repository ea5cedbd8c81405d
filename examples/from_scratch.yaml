# A recipe for one GPU: a fresh 190M-parameter backbone, a pretrained DINOv2-small and Huginn's tokenizer.
model:
  vision_init: timm/vit_small_patch14_dinov2.lvd142m
  backbone: {width: 1024, heads: 16, mlp_width: 3456}
  vision: {encoder: vit_small_patch14_dinov2, tile_size: 224, patch_size: 14, width: 384, heads: 6, blocks: 12, taps: [3, 6, 9, 12]}
depth: {mean: 8, ramp: 0.75}
data: {tokenizer: tomg-group-umd/huginn-0125, max_tiles: 4, max_tokens: 1024}
train: {global_batch: 64, micro_batch_tokens: 16384, optimizer: muon}
valid: {depths: [1, 4, 8, 16]}
stages:
  # Stage 1 shields what is pretrained. Here that is only the encoder: a frozen fresh backbone learns nothing.
  1: {train: {parts: all_but_encoder, lr: 3.0e-4}}
  2: {train: {lr: 3.0e-4, vision_lr_factor: 0.1}}
  3: {train: {lr: 1.0e-4, vision_lr_factor: 0.1}}
