"""Weights on disk: checkpoints, exports and pretrained models, in and out."""
