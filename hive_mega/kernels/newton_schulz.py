"""Muon's orthogonalisation: it keeps a matrix's singular vectors, and moves its singular values towards 1."""

import torch
from torch import Tensor

from hive_mega.config.muon import NEWTON_SCHULZ_STEPS, STRIP_ROWS

A, B, C = 3.4445, -4.7750, 2.0315  # A step takes each singular value s to A s + B s^3 + C s^5.
LEAST_NORM = 1e-7  # Nothing smaller is scaled up to 1, so zero stays zero, and a stale momentum fades.


def orthogonalised(x: Tensor) -> Tensor:
    """(matrices, rows, columns), in its own precision. It overwrites `x`."""
    is_tall = x.shape[1] > x.shape[2]
    # Rows first: one long fp32 sum loses digits.
    norms = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32)
    x /= torch.linalg.vector_norm(norms, dim=1, keepdim=True).clamp_(min=LEAST_NORM)
    spare = torch.empty_like(x)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = _gram(x.mT if is_tall else x)
        factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        factor.diagonal(dim1=1, dim2=2).add_(A)  # To add A x afterwards would copy x.
        x, spare = torch.bmm(x, factor, out=spare) if is_tall else torch.bmm(factor, x, out=spare), x
    return x


def _gram(x: Tensor) -> Tensor:
    """x x^T. It is symmetric, so what lies below each strip of rows is copied rather than computed."""
    count, rows, _ = x.shape
    gram = x.new_empty(count, rows, rows)
    for start in range(0, rows, STRIP_ROWS):
        stop = start + STRIP_ROWS
        torch.bmm(x[:, start:stop], x[:, start:].mT, out=gram[:, start:stop, start:])
        gram[:, stop:, start:stop] = gram[:, start:stop, stop:].mT
    return gram
