import pytest
import torch

from hive_mega.kernels import newton_schulz
from hive_mega.kernels.newton_schulz import orthogonalised
from tests.support.plain_muon import PlainMuon, orthogonalised_plainly


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("shape", [(40, 100), (100, 40), (48, 48), (1, 30), (30, 1)])
@pytest.mark.parametrize(("dtype", "noise"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
def test_each_matrix_of_a_batch_gets_what_its_svd_gives(monkeypatch, shape, dtype, noise):
    monkeypatch.setattr(newton_schulz, "STRIP_ROWS", 16)
    batch = drawn(4, *shape) * torch.tensor([1e3, 1, 1e-6, 1e-11]).view(4, 1, 1)
    for actual, matrix in zip(orthogonalised(batch.to(dtype, copy=True)), batch, strict=True):
        assert distance(actual, orthogonalised_plainly(matrix)) < noise


def test_zero_stays_zero_and_nearly_zero_stays_small():
    zero, faint, full = orthogonalised(drawn(40, 100) * torch.tensor([0, 1e-16, 1]).view(3, 1, 1))
    assert not zero.any() and faint.norm() < 1e-4 * full.norm()


def test_rounding_beside_a_gradient_of_rank_one_stays_small():
    """As of a layer that saw one token. Its other singular values are noise, and differ between layouts."""
    gradient = drawn(80, 1) * drawn(1, 200, seed=1)
    first, second = orthogonalised(gradient * (1 + 1e-7 * drawn(2, 80, 200, seed=2)))
    assert 0 < distance(first, second) < 5e-4


def test_the_tests_reference_steps_as_torchs_muon_does():
    ours, theirs = (drawn(60, 40).requires_grad_() for _ in range(2))
    settings = {"lr": 0.01, "weight_decay": 0.5}
    optimizers = [
        PlainMuon([{"params": [ours], "rows": [60], **settings}]),
        torch.optim.Muon([theirs], adjust_lr_fn="match_rms_adamw", **settings),
    ]
    for seed in (1, 2, 3):
        ours.grad, theirs.grad = drawn(60, 40, seed=seed), drawn(60, 40, seed=seed)
        for optimizer in optimizers:
            optimizer.step()
    assert (
        distance(ours.detach() - drawn(60, 40), theirs.detach() - drawn(60, 40)) < 0.01
    )  # It iterates in bf16.
