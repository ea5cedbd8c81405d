"""What `make test` runs on the null GPU. test_long.py has the rest."""

import pytest
import torch

from hive_mega.kernels.attention import packed_attention
from null_gpu import journal
from null_gpu.journal import SYNCHRONISATIONS, Call
from tests.cuda.checks import check_at_paper_size, check_layout
from tests.cuda.watching import assert_collectives_match, count


def plant_faults():
    x = torch.empty(37, 3, 96, dtype=torch.bfloat16, device="cuda")
    fp8, one = x.flatten(1).to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    weight = torch.empty(288, 32, dtype=fp8.dtype, device="cuda")
    faults = {
        "row-major operand": lambda: torch._scaled_mm(fp8, weight, one, one, out_dtype=x.dtype),
        "unaligned sum": lambda: torch._scaled_mm(fp8[:, :40], fp8[:32, :40].T, one, one, out_dtype=x.dtype),
        "int64 bounds": lambda: packed_attention(x, x, x, torch.tensor([0, 37], device="cuda"), 64),
        "bounds on the host": lambda: packed_attention(x, x, x, torch.tensor([0, 37], dtype=torch.int32), 64),
        "operand on the host": lambda: x + torch.ones(96),
        "more than the card": lambda: torch.empty(80 * 2**30, dtype=torch.uint8, device="cuda"),
    }
    for fault in faults.values():
        with pytest.raises((RuntimeError, ValueError)):
            fault()
    first = journal.position()
    x.sum().item()
    return count(journal.entries_since(first), SYNCHRONISATIONS)


def test_the_null_gpu_catches_planted_faults_and_sees_a_wait(on_null_gpu):
    assert on_null_gpu(plant_faults) == [1]


@pytest.mark.parametrize(
    "change",
    [{"device": 0}, {"size": 8}, {"call": Call.ALL_GATHER}, {"handle": 2}],
    ids=["wrong GPU", "other size", "other collective", "other communicator"],
)
def test_collectives_that_do_not_match_are_noticed(change):
    first, second = (
        journal.Entry(Call.ALL_REDUCE, device=r, handle=1, size=4, rank=r, ranks=2) for r in (0, 1)
    )
    assert_collectives_match([[first], [second]])
    with pytest.raises(AssertionError):
        assert_collectives_match([[first], [second._replace(**change)]])


def test_one_of_64_ranks_trains_the_papers_model_in_compiled_fp8(on_null_gpu, paper):
    check_at_paper_size(on_null_gpu, paper[3].changed("precision=fp8"), gpus=64)


def test_replicas_of_a_ring_agree_on_their_collectives(on_null_gpu, world, tmp_path):
    check_layout(on_null_gpu, world, tmp_path, 4, {"parallel.pipeline": 2, "precision": "bf16"})
