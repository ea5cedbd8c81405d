# The paper's model and its three stages. Unlisted settings default to the paper's too.
model:
  init: "???"  # Stages 2 and 3 start from the run of the stage before.
  vision_init: timm/vit_intern300m_patch14_448.ogvl_2pt5
  backbone: {vocab_size: 65536}
depth: {draw: per_step}
data: {tokenizer: tomg-group-umd/huginn-0125}
# Under `plan`, the samples are the paper's. Their lengths and sizes are our guesses.
stages:
  1:
    model: {init: tomg-group-umd/huginn-0125}
    data: {max_tiles: 4, max_tokens: 1536}
    train: {parts: connectors, lr: 1.0e-3}
    plan: {samples: 558000, tokens: 450, tiles: 1.6, image_kib: 50}
  2:
    data: {max_tiles: 2, max_tokens: 2048}
    train: {lr: 1.0e-5}
    plan: {samples: 2500000, tokens: 1000, tiles: 2, image_kib: 200}
  3:
    data: {max_tiles: 2, max_tokens: 2048}
    train: {lr: 1.0e-6}
    plan: {samples: 3400000, tokens: 1000, tiles: 2, image_kib: 200}
