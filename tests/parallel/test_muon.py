"""Muon on real ranks, against plain training with Muon from its definition."""

import shutil
from functools import cache, partial
from importlib import import_module

import pytest
import torch

from hive_mega.checkpoint.format import KINDS, Checkpoint, checkpoint_folder, write_array
from hive_mega.config import Request
from hive_mega.errors import UserError
from hive_mega.job.preparation import prepare_job
from hive_mega.planning import muon
from tests.checkpoint.test_checkpoints import poison
from tests.model.test_changing_the_model import FRESH_GATE, PlainGatedHive
from tests.parallel.test_layouts import LAYOUTS, SEED, assert_matches, curve, interrupted_copy, layout
from tests.support.jobs import run_job
from tests.support.plain_llama import PlainLlama
from tests.support.plain_muon import rows_of_matrices
from tests.support.plain_training import train_plainly
from tests.support.world import World, read_arrays
from tests.train import test_lora

MUON = SEED | {"train.optimizer": "muon", "data.valid": "null"}
long = pytest.mark.long


def in_many_rounds():
    muon.ROUND_ELEMENTS = 30_000


def train(world, run, arrangement, settings=None, stage=3, plants=()):
    ranks, of_layout = arrangement
    command = world.command(run, stage, of_layout | MUON | (settings or {}))
    run_job(command, ranks, [in_many_rounds, *plants]).succeeded()
    return run


@pytest.fixture(scope="module")
def parent(llama, tmp_path_factory):
    """It starts as a looped parent does, so that zeros cut some matrices off from any gradient."""
    world = World(tmp_path_factory.mktemp("parent"), llama.shape)
    world.data.symlink_to(llama.data)
    shutil.copytree(llama.init, world.init)
    for name, weight in read_arrays(llama.init).items():
        if name.startswith(("adapter_state", "vision.mergers")) and ".proj." in name:
            write_array(world.init, f"weights/{name}", torch.zeros_like(weight).numpy())
    return world


@pytest.fixture(scope="module")
def parents_run(parent, tmp_path_factory):
    return train(parent, tmp_path_factory.mktemp("muon"), layout(replicas=2, tensor=2))


def test_a_looped_parent_trains_and_resumes_alike_on_any_layout(parent, parents_run, tmp_path):
    expected = train_plainly(parent, parent.config(3, MUON), PlainLlama)
    assert_matches(parent, parents_run, *expected)
    resumed = interrupted_copy(parents_run, tmp_path / "run")
    assert_matches(parent, train(parent, resumed, layout(pipeline=2, train__offload=True)), *expected)


def test_matrices_have_no_second_moment(parent, parents_run):
    weights, first, second = map(Checkpoint(checkpoint_folder(parents_run, 4)).arrays, KINDS)
    matrices = {name for name, each in weights.items() if rows_of_matrices(name, each, parent.model.backbone)}
    assert first.keys() == weights.keys() and second.keys() == weights.keys() - matrices
    assert {"vocabulary.weight", "head.weight", "core.0.qk_norm"} <= second.keys()


def test_a_run_keeps_its_optimizer(parents_run, unbroken, tmp_path):
    def going_on(*words):
        return prepare_job(Request.parse("tiny", 3, overrides=list(words)), 1).config.train.optimizer

    for run, step, own, other in ((parents_run, 2, "muon", "torch"), (unbroken, 6, "torch", "muon")):
        branch = [f"run.branch_from={checkpoint_folder(run, step)}", f"run.dir={tmp_path}"]
        for words in ([f"run.dir={run}", "train.steps=20"], branch):
            assert going_on(*words) == own
            with pytest.raises(UserError, match=f"train.optimizer is {own}, not {other}"):
                going_on(*words, f"train.optimizer={other}")
    assert going_on(f"run.dir={unbroken}", "train.optimizer=apex") == "apex"


@pytest.fixture(scope="module")
def expected(world):
    return cache(lambda stage: train_plainly(world, world.config(stage, MUON)))


@long
@pytest.mark.parametrize(
    ("stage", "saved", "resumed"), [(3, "TP2xPP2xDP2", "DP3"), (3, "TP3", "DP1"), (1, "PP2xDP2", "TP2")]
)
def test_huginn_trains_and_resumes_alike_on_any_layout(world, expected, tmp_path, stage, saved, resumed):
    run = train(world, tmp_path / "first", LAYOUTS[saved], stage=stage)
    assert_matches(world, run, *expected(stage))
    run = train(world, interrupted_copy(run, tmp_path / "second"), LAYOUTS[resumed], stage=stage)
    assert_matches(world, run, *expected(stage))


@long
def test_loras_factors_are_matrices_where_a_rank_has_no_key_head(llama, tmp_path):
    train(llama, tmp_path, layout(tensor=4), test_lora.LORA)
    plain = train_plainly(llama, llama.config(3, MUON | test_lora.LORA), PlainLlama)
    test_lora.assert_matches(llama, tmp_path, *plain)


@long
def test_a_rules_matrix_is_muons(world, tmp_path):
    know_the_gate, settings = partial(import_module, "examples.gated_state"), {"model.rule": "Gate"}
    know_the_gate()
    train(world, tmp_path, layout(tensor=2, pipeline=2), settings, plants=[know_the_gate])
    history, weights = train_plainly(world, world.config(3, MUON | settings), PlainGatedHive)
    for name, start in FRESH_GATE.items():
        weight = weights.pop(name)
        assert (read_arrays(tmp_path)[name] - weight).norm() < 2e-3 * (weight - start).norm()
    assert_matches(world, tmp_path, history, weights)


@long
@pytest.mark.parametrize(("precision", "noise"), [("bf16", 0.02), ("fp8", 0.1)])
def test_low_precision_stays_within_its_rounding_and_resumes_bit_for_bit(
    world, expected, tmp_path, precision, noise
):
    arrangement, history = layout(replicas=2, precision=precision), torch.tensor(expected(3)[0])
    unbroken = train(world, tmp_path / "first", arrangement)
    actual = curve(unbroken, "loss", "grad_norm")
    torch.testing.assert_close(actual[:, 0], history[:, 0], rtol=noise / 5, atol=0)
    torch.testing.assert_close(actual[:, 1], history[:, 1], rtol=noise, atol=0)
    resumed = train(world, interrupted_copy(unbroken, tmp_path / "second"), arrangement)
    for kind in KINDS:
        torch.testing.assert_close(read_arrays(resumed, kind), read_arrays(unbroken, kind), rtol=0, atol=0)


@long
def test_a_skipped_step_changes_nothing(parent, parents_run, tmp_path):
    run = shutil.copytree(parents_run, tmp_path / "run")
    before = {kind: read_arrays(run, kind) for kind in KINDS}
    train(parent, run, layout(replicas=2), {"train.steps": 5}, plants=[partial(poison, 5, rank=1)])
    assert Checkpoint(checkpoint_folder(run, 5)).record.updates == 4
    torch.testing.assert_close({kind: read_arrays(run, kind) for kind in KINDS}, before, rtol=0, atol=0)
