"""The layout never changes the result: real ranks against plain, one-sample-at-a-time training."""

import shutil
from functools import cache

import pytest
import torch

from hive_mega.checkpoint.pretrained import open_pretrained
from hive_mega.planning.depths import draw_depths
from tests.support.plain_training import train_plainly
from tests.support.world import read_arrays, read_metrics

SEED = {"run.seed": 8}


def layout(replicas=1, tensor=1, pipeline=1, **settings):
    dotted = {key.replace("__", "."): value for key, value in settings.items()}
    parallel = {"parallel.tensor": tensor, "parallel.pipeline": pipeline}
    return replicas * tensor * pipeline, SEED | parallel | dotted


LAYOUTS = {
    "DP1": layout(train__micro_batch_tokens=4096),
    "DP2": layout(replicas=2, train__recompute="full"),
    "DP3": layout(replicas=3, train__micro_batch_tokens=1, data__workers=1),
    "TP2": layout(tensor=2, train__recompute="selective"),
    "PP2": layout(pipeline=2),
    "TP3": layout(tensor=3),
    "PP3": layout(pipeline=3),
    "PP4": layout(pipeline=4),
    "TP2xDP2": layout(replicas=2, tensor=2),
    "PP2xDP2": layout(replicas=2, pipeline=2, train__offload=True),
    "literal": layout(pipeline=3, parallel__placement="literal"),
    "TP2xPP2xDP2": layout(replicas=2, tensor=2, pipeline=2),
}


@pytest.fixture(scope="module")
def expected(world):
    return cache(lambda stage: train_plainly(world, world.config(stage, SEED)))


@pytest.fixture(scope="module")
def trained(world, tmp_path_factory):
    @cache
    def run(name, stage=3, precision="fp32"):
        folder, (ranks, settings) = tmp_path_factory.mktemp("run"), LAYOUTS[name]
        world.train(folder, ranks, stage, settings | {"precision": precision})
        return folder

    return run


def interrupted_copy(run, destination):
    """The run as a kill before its last save would have left it."""
    shutil.copytree(run, destination, ignore=shutil.ignore_patterns("step-00000004"))
    return destination


def curve(run, *keys):
    return torch.tensor([[line[key] for key in keys] for line in read_metrics(run)])


def assert_matches(world, run, history, weights):
    torch.testing.assert_close(curve(run, "loss", "grad_norm"), torch.tensor(history), rtol=1e-4, atol=0)
    start, actual = read_arrays(world.init), read_arrays(run)
    for name, weight in weights.items():
        # Adam turns noise into steps where the gradient is zero in theory, as for the ViT's key bias.
        if not name.endswith("qkv.bias"):
            assert (actual[name] - weight).norm() <= 2e-3 * (weight - start[name]).norm() + 1e-7, name


def test_the_steps_cover_the_hard_cases(world, expected):
    config, corpus = world.config(3, SEED), world.corpus
    tiles = corpus.lengths(corpus.order(config.run.seed).ids(0, 16)).tiles.reshape(4, 4)
    depths = {int(depth) for step in range(1, 5) for depth in draw_depths(config, step)}
    assert (tiles.sum(axis=1) == 0).any(), "a text-only step"
    assert (tiles > 3).any(), "a sample with two images"
    assert min(depths) < 4 and max(depths) > 11
    assert all(norm > config.train.clip for _, norm in expected(3)[0])


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_equals_plain_training(world, expected, trained, name, stage):
    run = trained(name, stage)
    assert_matches(world, run, *expected(stage))
    last, alone = read_metrics(run)[-1], read_metrics(trained("DP1", stage))[-1]
    assert last["valid_loss"] == pytest.approx(alone["valid_loss"], rel=1e-4)


@pytest.mark.parametrize(("saved", "resumed"), list(zip(LAYOUTS, [*list(LAYOUTS)[1:], "DP1"], strict=True)))
def test_checkpoint_continues_on_another_layout(world, expected, trained, tmp_path, saved, resumed):
    run, (ranks, settings) = interrupted_copy(trained(saved), tmp_path / "run"), LAYOUTS[resumed]
    world.train(run, ranks, 3, settings)
    assert_matches(world, run, *expected(3))


@pytest.mark.parametrize(
    ("name", "stage", "precision"),
    [("DP1", 3, "fp32"), ("DP2", 1, "bf16"), ("DP3", 3, "fp32"), ("PP2", 3, "fp8")],
)
def test_resuming_equals_not_stopping_bit_for_bit(world, trained, tmp_path, name, stage, precision):
    unbroken, (ranks, settings) = trained(name, stage, precision), LAYOUTS[name]
    run = interrupted_copy(unbroken, tmp_path / "run")
    world.train(run, ranks, stage, settings | {"precision": precision})
    assert curve(run, "step", "loss", "grad_norm").equal(curve(unbroken, "step", "loss", "grad_norm"))
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(read_arrays(run, kind), read_arrays(unbroken, kind), rtol=0, atol=0)


@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.long), 3])
@pytest.mark.parametrize("name", ["DP1", "DP3", "TP2xPP2xDP2"])
@pytest.mark.parametrize(("precision", "noise"), [("bf16", 0.02), ("fp8", 0.1)])
def test_low_precision_stays_within_its_rounding(expected, trained, name, stage, precision, noise):
    actual, history = (
        curve(trained(name, stage, precision), "loss", "grad_norm"),
        torch.tensor(expected(stage)[0]),
    )
    torch.testing.assert_close(actual[:, 0], history[:, 0], rtol=noise / 5, atol=0)
    torch.testing.assert_close(actual[:, 1], history[:, 1], rtol=noise, atol=0)


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("name", ["DP3", "PP2", "TP2", "TP2xPP2xDP2"])
def test_in_low_precision_a_layout_changes_no_more_than_rounding_does(trained, name, precision):
    """Rounding noise is how far one process is from fp32. Two runs that round apart differ by 1.4 of it."""

    def results(run):
        moments = read_arrays(run, "exp_avg")  # A weighted sum of the four steps' gradients.
        gradients = torch.cat([moments[weight].flatten() for weight in sorted(moments)])
        return curve(run, "loss"), curve(run, "grad_norm"), gradients

    exact, alone, spread = map(
        results, (trained("DP1"), trained("DP1", 3, precision), trained(name, 3, precision))
    )
    noise = list(map(distance, alone, exact))
    shares = [distance(*pair) / each for *pair, each in zip(spread, alone, noise, strict=True)]
    print(
        f"{precision} {name}: noise",
        *(f"{each:.1e}" for each in noise),
        "| shares",
        *(f"{each:.2f}" for each in shares),
    )
    # Four losses and norms are few draws of the noise, and the gradients are many.
    assert max(shares[:2]) < 3 and shares[2] < 1.5


@pytest.mark.parametrize("name", ["DP3", "PP2xDP2"])
def test_a_replica_may_be_left_without_a_sample(world, tmp_path, name):
    ranks, settings = LAYOUTS[name]
    settings = settings | {"train.global_batch": 1}
    world.train(tmp_path, ranks, 3, settings)
    assert_matches(world, tmp_path, *train_plainly(world, world.config(3, settings)))


def test_the_encoder_alone_can_be_frozen(world, tmp_path):
    ranks, settings = LAYOUTS["PP2xDP2"]
    settings = settings | {"train.parts": "all_but_encoder"}
    world.train(tmp_path, ranks, 3, settings)
    assert_matches(world, tmp_path, *train_plainly(world, world.config(3, settings)))


def test_a_checkpoint_has_the_tile_budget_of_its_data(world, tmp_path):
    world.train(tmp_path, 1, 3, {"train.steps": 1, "data.max_tiles": 9})
    assert open_pretrained(tmp_path).max_tiles == world.corpus.encoding.max_tiles != 9


def test_frozen_weights_have_no_optimizer_state_and_are_not_rounded(world, trained):
    run = trained("DP2", 1, "bf16")
    start, weights, moments = read_arrays(world.init), read_arrays(run), read_arrays(run, "exp_avg")
    assert {name.split(".")[1] for name in moments} == {"projector", "mergers"}
    assert {name for name in weights if not weights[name].equal(start[name])} <= moments.keys()
