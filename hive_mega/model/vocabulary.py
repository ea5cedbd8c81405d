"""A matrix that embeds tokens, or scores them, or both."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hive_mega.model.traits import Split, Splittable

LOGITS_PER_CHUNK = 2**26


class Vocabulary(Splittable):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size, width))

    def embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight).float()

    def likeliest(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden).argmax(-1)

    def score(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's cross-entropy, and whether it is the likeliest token."""
        logits = self.logits(hidden)
        return F.cross_entropy(logits, targets, reduction="none"), logits.argmax(-1) == targets

    def splits(self) -> dict[str, Split]:
        return {"weight": Split(0, torch.arange(len(self.weight)).view(1, -1, 1), padded=True)}


def score_in_chunks(scorer: Vocabulary, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A long text's logits are not kept, but made again on the way back. `scorer` may be one rank's part."""
    rows = max(1, LOGITS_PER_CHUNK // len(scorer.weight))
    score = partial(checkpoint, scorer.score, use_reentrant=False) if len(hidden) > rows else scorer.score
    losses, right = zip(*map(score, hidden.split(rows), targets.split(rows)), strict=True)
    return torch.cat(losses), torch.cat(right)
