import torch

from hive_mega.generate.passes import Passes, Token


@torch.no_grad()
def passed_singly(batch, ids, depths, threshold=None):
    """The hidden states of each of `ids` in turn, which follow all of the batch's prompts alike."""
    passes = Passes(batch)
    for offset, (token, depth) in enumerate(zip(ids, depths, strict=True)):
        tokens = [Token(sequence, token, length + offset) for sequence, length in enumerate(batch.lengths)]
        passes.enter(tokens)
        passes.loop(tokens, depth, depth, threshold)
        yield passes.read_out(tokens)
