"""A new rule for the state: a learned gate chooses how much of the last state each channel keeps.

This file takes the place of the `hive-mega` command, so that every subcommand knows the rule:

    python examples/gated_state.py train --recipe tiny --stage 3 model.rule=Gate data.train=DATA run.dir=RUN
    python examples/gated_state.py generate RUN --prompt "Hello"
"""

import torch
from torch import Tensor, nn

from hive_mega import Rule, register
from hive_mega.cli import main


@register
class Gate(Rule):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.keep = nn.Linear(2 * width, width)
        # It starts by keeping 5%, so a model that trained without it still works.
        nn.init.zeros_(self.keep.weight)
        nn.init.constant_(self.keep.bias, -3)

    def forward(self, state: Tensor, proposal: Tensor) -> Tensor:
        kept = self.keep(torch.cat([state, proposal], dim=-1)).sigmoid()
        return kept * state + (1 - kept) * proposal


if __name__ == "__main__":
    main()
