# Trains on a CPU in minutes, from fresh weights, with no download.
model:
  backbone: {width: 96, heads: 6, mlp_width: 256, prelude_blocks: 1, core_blocks: 2, coda_blocks: 1, context: 1024}
  vision:
    encoder: vit_tiny_patch16_224
    tile_size: 64
    patch_size: 8
    width: 48
    heads: 3
    blocks: 4
    taps: [1, 2, 3, 4]
    # Drawings are mostly light background. Unless that is near zero, it drowns a fresh encoder's gradients.
    mean: [0.83, 0.83, 0.83]
depth: {mean: 3, ramp: 0.75}
data: {max_tiles: 2, max_tokens: 512, shuffle_window: 8192, workers: 0}
train: {global_batch: 16, micro_batch_tokens: 2048, optimizer: muon, lr: 1.0e-3, vision_lr_factor: 0.2}
valid: {depths: [1, 4, 8]}
precision: fp32
compile: false
run: {log_every: 50}
stages:
  1: {train: {parts: connectors, steps: 200}}
  2: {train: {steps: 1000}}
  3: {train: {steps: 4000}}
