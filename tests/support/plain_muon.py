"""Muon from its definition: on whole matrices in one process, through the SVD rather than by iterating."""

import re

import torch

MATRICES = r"(?!vocabulary|head).*\.(weight|lora\.a|lora\.b)"


def orthogonalised_plainly(matrix):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


def rows_of_matrices(name, weight, backbone):
    """Of each matrix in that weight. None if it is AdamW's."""
    rows = weight.shape[0]
    if len(weight.shape) != 2 or not re.fullmatch(MATRICES, name):
        return None
    layer = re.sub(r"\.(weight|lora\.b)$", "", name)
    if layer.endswith("qkv") and (name.startswith("vision") or backbone.family == "huginn"):
        return [rows // 3] * 3
    if layer.endswith("qkv"):
        return [heads * backbone.head_width for heads in (backbone.heads, *[backbone.key_heads] * 2)]
    return [rows // 2] * 2 if layer.endswith("mlp.fc") else [rows]


class PlainMuon(torch.optim.Optimizer):
    """A group has one weight, and its `rows`."""

    def __init__(self, groups):
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            [weight], lr = group["params"], group["lr"]
            self.state[weight]["momentum"] = momentum = (
                0.95 * self.state[weight].get("momentum", 0) + 0.05 * weight.grad
            )
            weight *= 1 - lr * group["weight_decay"]
            directions = (0.95 * momentum + 0.05 * weight.grad).split(group["rows"])
            for matrix, direction in zip(weight.split(group["rows"]), directions, strict=True):
                matrix -= lr * 0.2 * max(matrix.shape) ** 0.5 * orthogonalised_plainly(direction)
