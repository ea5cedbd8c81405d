"""From logits to tokens."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hive_mega.generate.decoding import Decoding
from hive_mega.seeds import Stream, derive_seed


def pick_tokens(logits: Tensor, places: Iterable[tuple[int, int]], decoding: Decoding) -> Tensor:
    """One token for each row. Its draw depends on its prompt's index and its position, never on its batch."""
    if not decoding.temperature:
        return logits.argmax(-1)
    draws = [[derive_seed(decoding.seed, Stream.SAMPLING, *place) % 2**53 / 2**53] for place in places]
    chances = torch.tensor(draws, dtype=torch.float64, device=logits.device)
    best, tokens = logits.topk(min(decoding.top_k or logits.shape[-1], logits.shape[-1]))
    shares = ((best - best[:, :1]).double() / decoding.temperature).softmax(-1)
    mass = shares.where(shares.cumsum(-1) - shares < decoding.top_p, 0).cumsum(-1)
    return tokens.gather(-1, torch.searchsorted(mass, chances * mass[:, -1:]))[:, 0]
