"""Grouped heads, biases, query and key norms and an untied head on real ranks, against transformers."""

import pytest
import torch

from tests.parallel.test_layouts import SEED, assert_matches, curve, interrupted_copy, layout
from tests.support.plain_llama import SHAPE, PlainLlama
from tests.support.plain_training import train_plainly
from tests.support.world import World


@pytest.fixture(scope="module")
def expected(llama):
    return train_plainly(llama, llama.config(3, SEED), PlainLlama)


def train(world, run, arrangement, stage=3):
    ranks, settings = arrangement
    world.train(run, ranks, stage, settings)
    return run


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        (layout(tensor=2, pipeline=2), layout(replicas=2, train__recompute="selective")),
        pytest.param(layout(tensor=4, train__recompute="full"), layout(tensor=3), marks=pytest.mark.long),
        pytest.param(layout(tensor=2, compile=True), layout(replicas=2, tensor=2), marks=pytest.mark.long),
        pytest.param(layout(pipeline=3, parallel__placement="literal"), layout(), marks=pytest.mark.long),
    ],
)
def test_it_trains_and_resumes_alike_on_any_layout(llama, expected, tmp_path, saved, resumed):
    assert_matches(llama, run := train(llama, tmp_path / "first", saved), *expected)
    assert_matches(llama, train(llama, interrupted_copy(run, tmp_path / "second"), resumed), *expected)


@pytest.mark.parametrize(
    ("precision", "noise"), [pytest.param("bf16", 0.02, marks=pytest.mark.long), ("fp8", 0.1)]
)
def test_low_precision_stays_within_its_rounding(llama, expected, tmp_path, precision, noise):
    actual = curve(train(llama, tmp_path, layout(tensor=2, precision=precision)), "loss", "grad_norm")
    torch.testing.assert_close(actual[:, 0], torch.tensor(expected[0])[:, 0], rtol=noise / 5, atol=0)
    torch.testing.assert_close(actual[:, 1], torch.tensor(expected[0])[:, 1], rtol=noise, atol=0)


@pytest.mark.long
@pytest.mark.parametrize("stage", [1, 3])
def test_a_tied_model_that_is_all_core(tmp_path, stage):
    outer = {"model.backbone.prelude_blocks": 0, "model.backbone.coda_blocks": 0, "model.backbone.tied": True}
    world = World.create(tmp_path, SHAPE | outer)
    run = train(world, tmp_path / "run", layout(tensor=2, pipeline=2), stage)
    assert_matches(world, run, *train_plainly(world, world.config(stage, SEED), PlainLlama))
