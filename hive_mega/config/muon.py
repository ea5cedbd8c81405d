"""Muon's constants, which the trainer and the planner share. No setting changes them."""

MOMENTUM = 0.95
UPDATE_RMS = 0.2  # About what AdamW's updates have, so that its learning rates carry over.
NEWTON_SCHULZ_STEPS = 5
STRIP_ROWS = 1536  # Of a Gram matrix, in one product. Thinner strips would leave much of a GPU idle.
