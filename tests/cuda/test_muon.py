"""Muon on the null GPU."""

import pytest

from null_gpu.journal import SYNCHRONISATIONS, Call
from tests.cuda.checks import check_at_paper_size, check_layout
from tests.cuda.watching import count

pytestmark = pytest.mark.long


def test_one_of_64_ranks_fits_as_planned_and_waits_no_more_often(on_null_gpu, paper):
    check_at_paper_size(on_null_gpu, paper[3].changed("train.optimizer=muon", "compile=false"), 64)


@pytest.mark.parametrize("offload", [False, True])
def test_real_ranks_agree_on_their_exchanges(on_null_gpu, world, tmp_path, offload):
    settings = {
        "train.optimizer": "muon",
        "precision": "bf16",
        "parallel.tensor": 2,
        "train.offload": offload,
    }
    for watched in check_layout(on_null_gpu, world, tmp_path, 2 if offload else 4, settings):
        assert all(count(step, {Call.SEND}) for step in watched.steps)
        assert offload or {count(step, SYNCHRONISATIONS) for step in watched.steps} == {2}
