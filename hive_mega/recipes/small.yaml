# One GPU: a loop around SmolVLM, which brings its shape, its encoder and its tokenizer. Any stage can come first.
model: {init: HuggingFaceTB/SmolVLM-256M-Instruct}
depth: {mean: 3, ramp: 0.75}
data: {max_tiles: 4, max_tokens: 2048}
# The adapter starts at zero, and has further to go than the weights that are pretrained.
train: {global_batch: 64, optimizer: muon, lr: 3.0e-5, adapter_lr_factor: 10}
valid: {depths: [1, 2, 4, 8]}
stages:
  # With train.parts=connectors the adapter would stay at zero, and the loop unused.
  1: {train: {parts: all_but_encoder}}
  2: {train: {vision_lr_factor: 0.2}}
  3: {train: {vision_lr_factor: 0.2}}
