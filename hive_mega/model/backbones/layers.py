"""What the families' blocks have in common."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hive_mega.config import FP8_ALIGNMENT, BackboneConfig
from hive_mega.kernels.linear import Projection
from hive_mega.model.traits import Split, Splittable


def optional_bias(width: int, is_present: bool) -> nn.Parameter | None:
    """Beside its `Projection`, so that it needs no kernel and can follow the sum over ranks."""
    return nn.Parameter(torch.zeros(width)) if is_present else None


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


class GatedMLP(Splittable):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.fc = Projection(config.width, 2 * config.mlp_width)
        self.fc_bias = optional_bias(2 * config.mlp_width, "mlp" in config.biases)
        self.proj = Projection(config.mlp_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = biased(self.fc(x), self.fc_bias).chunk(2, dim=-1)
        return self.proj(F.silu(gate) * up)

    def splits(self) -> dict[str, Split]:
        rows = Split(0, torch.arange(len(self.fc.weight)).view(2, -1, 1), FP8_ALIGNMENT)
        splits = {"fc.weight": rows, "proj.weight": Split(1, rows.entries[:1], FP8_ALIGNMENT)}
        return splits | ({} if self.fc_bias is None else {"fc_bias": rows})
