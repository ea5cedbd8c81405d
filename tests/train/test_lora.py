"""LoRA on real ranks, against autograd through W + alpha / rank * B A."""

import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from hive_mega import HiveModel
from hive_mega.checkpoint.export import export_model
from hive_mega.checkpoint.format import CheckpointRecord, write_array, write_index
from hive_mega.checkpoint.pretrained import Pretrained, open_pretrained
from hive_mega.config import ModelConfig, Request, load_config
from hive_mega.errors import UserError
from hive_mega.job.preparation import prepare_job
from hive_mega.kernels.lora import LoraLinear
from hive_mega.model.fresh import fresh_weights
from hive_mega.model.lora import fresh_factors
from hive_mega.model.weights import WHOLE, LazyTensor, shapes_of
from tests.parallel.test_layouts import LAYOUTS, SEED, curve, interrupted_copy, layout
from tests.support.plain_llama import SHAPE, PlainLlama
from tests.support.plain_training import CPU, plain_factors, train_plainly, with_updates
from tests.support.ranks import run_ranks
from tests.support.world import World, read_arrays, read_metrics
from tests.train.test_fast_path import one_rank, take_step, with_images

# So large an alpha that both factors weigh in the gradient's norm from the second step on.
LORA = {"train.lora_rank": 3, "train.lora_alpha": 100}
LLAMA = ["model.backbone.family=llama", "model.backbone.vocab_size=64"]
MORE_LAYOUTS = [pytest.param(name, marks=pytest.mark.long) for name in ("DP2", "TP3", "PP2xDP2")]


@pytest.fixture(scope="module")
def expected(world):
    return train_plainly(world, world.config(3, SEED | LORA))


@pytest.fixture(scope="module")
def trained(world, tmp_path_factory):
    @cache
    def run(name, precision="fp32"):
        folder, (ranks, settings) = tmp_path_factory.mktemp("lora"), LAYOUTS[name]
        world.train(folder, ranks, 3, settings | LORA | {"precision": precision})
        return folder

    return run


def assert_matches(world, run, history, weights):
    torch.testing.assert_close(curve(run, "loss", "grad_norm"), torch.tensor(history), rtol=1e-4, atol=0)
    fresh = fresh_factors({name: weight.shape for name, weight in weights.items()}, SEED["run.seed"])
    start, actual = read_arrays(world.init) | {n: f.read(WHOLE) for n, f in fresh.items()}, read_arrays(run)
    assert actual.keys() == weights.keys()
    for name, weight in weights.items():
        # Adam turns noise into steps where the gradient is zero in theory, as for the ViT's key bias.
        if not (name.startswith("vision.") and name.endswith("qkv.bias")):
            assert (actual[name] - weight).norm() <= 2e-3 * (weight - start[name]).norm(), name


@pytest.mark.parametrize("name", ["DP1", "TP2xDP2", *MORE_LAYOUTS])
def test_layout_equals_plain_lora(world, expected, trained, name):
    assert_matches(world, trained(name), *expected)


def test_a_checkpoint_continues_on_another_layout(world, expected, trained, tmp_path):
    run, (ranks, settings) = interrupted_copy(trained("TP2xDP2"), tmp_path / "run"), LAYOUTS["PP2"]
    world.train(run, ranks, 3, settings)  # The run's own rank and alpha stand.
    assert_matches(world, run, *expected)


@pytest.mark.parametrize(
    ("shape", "arrangement"),
    [
        ({}, layout(tensor=2)),
        pytest.param({}, layout(tensor=4, train__recompute="full"), marks=pytest.mark.long),
        pytest.param({"model.backbone.prelude_blocks": 0}, layout(pipeline=2), marks=pytest.mark.long),
    ],
)
def test_a_llama_with_grouped_heads_equals_plain_lora(tmp_path, shape, arrangement):
    llama, (ranks, settings) = World.create(tmp_path, SHAPE | shape), arrangement
    llama.train(tmp_path / "run", ranks, 3, settings | LORA)
    assert_matches(llama, tmp_path / "run", *train_plainly(llama, llama.config(3, SEED | LORA), PlainLlama))


@pytest.mark.long
@pytest.mark.parametrize(("precision", "noise"), [("bf16", 0.02), ("fp8", 0.1)])
def test_low_precision_stays_within_its_rounding_and_resumes_bit_for_bit(
    world, expected, trained, tmp_path, precision, noise
):
    """A merged weight that drifted would not come back from the checkpoint."""
    unbroken, history = trained("DP1", precision), torch.tensor(expected[0])
    actual = curve(unbroken, "loss", "grad_norm")
    torch.testing.assert_close(actual[:, 0], history[:, 0], rtol=noise / 5, atol=0)
    torch.testing.assert_close(actual[:, 1], history[:, 1], rtol=noise, atol=0)
    world.train(run := interrupted_copy(unbroken, tmp_path / "run"), settings=LAYOUTS["DP1"][1])
    assert curve(run, "loss", "grad_norm").equal(actual)
    torch.testing.assert_close(read_arrays(run), read_arrays(unbroken), rtol=0, atol=0)


def test_only_factors_adapter_and_vision_have_optimizer_state(trained):
    moments = read_arrays(trained("DP1"), "exp_avg")
    in_full = {name.split(".")[0] for name in moments if ".lora." not in name}
    assert in_full == {"vision", "adapter_state", "adapter_input"}
    assert sum(".lora." in name for name in moments) == 2 * 4 * (1 + 4 + 1)


def test_whatever_opens_the_run_sees_the_merged_weights(world, trained, tmp_path):
    run, stored = trained("DP1"), read_arrays(trained("DP1"))
    factors = {name: stored.pop(name) for name in list(stored) if ".lora." in name}
    merged = with_updates(stored, factors, world.config(3, LORA).train)
    assert (merged["core.0.mlp.fc.weight"] - stored["core.0.mlp.fc.weight"]).abs().max() > 1e-3
    torch.testing.assert_close(HiveModel.from_pretrained(run).state_dict(), merged)
    rows = open_pretrained(run).weights["core.0.mlp.fc.weight"].read(slice(5, 9))
    torch.testing.assert_close(rows, merged["core.0.mlp.fc.weight"][5:9])

    export_model(run, tmp_path / "export", dtype=torch.float32)
    exported = {name: each.read(WHOLE) for name, each in open_pretrained(tmp_path / "export").weights.items()}
    torch.testing.assert_close(exported, merged)
    assert b"lora" not in (tmp_path / "export" / "config.json").read_bytes()

    # A next stage freezes them, under factors of its own. So slow a step leaves the model as it was.
    settings = SEED | {"model.init": run, "train.lora_rank": 2, "train.steps": 1, "train.lr": 1e-12}
    [line] = world.train(tmp_path / "next", settings=settings)
    following = read_arrays(tmp_path / "next")
    torch.testing.assert_close({name: following[name] for name in merged}, merged)
    assert line["valid_loss"] == pytest.approx(read_metrics(run)[-1]["valid_loss"], rel=0.02)


def test_a_run_that_moves_only_its_factors_is_told_from_its_start_and_from_its_export(tmp_path):
    """As a text model's at depth 1 does."""
    config = ModelConfig(backbone=load_config("tiny", 3, None, LLAMA).model.backbone, vision=None)
    start = {name: each.read(WHOLE) for name, each in fresh_weights(config, 1, 0, CPU).items()}
    record = CheckpointRecord(step=1, updates=1, model=config, max_tiles=1, max_tokens=8, lora_scale=1)
    fingerprints = {Pretrained(config, {n: LazyTensor.of(w) for n, w in start.items()}, tmp_path).fingerprint}
    for step in (1, 2):
        factors = {name: each.detach() + step for name, each in plain_factors(start, 2, seed=0).items()}
        arrays = {f"weights/{name}": each.numpy() for name, each in (start | factors).items()}
        for path, values in arrays.items():
            write_array(tmp_path / str(step), path, values)
        write_index(tmp_path / str(step), record, shapes_of(arrays))
        run = open_pretrained(tmp_path / str(step))
        fingerprints |= {run.fingerprint, replace(run, checkpoint=None).fingerprint}
    assert len(fingerprints) == 5


def test_fresh_factors_depend_on_the_seed_and_the_name_alone():
    def drawn(seed, *names):
        shapes = {f"{name}.lora.{factor}": (16, 400) for name in names for factor in "ab"}
        return {name: each.read(WHOLE) for name, each in fresh_factors(shapes, seed).items()}

    both, alone = drawn(1, "x", "y"), drawn(1, "y")
    a = both["y.lora.a"]
    assert a.equal(alone["y.lora.a"]) and not both["y.lora.b"].any()
    assert not a.equal(both["x.lora.a"]) and not a.equal(drawn(2, "y")["y.lora.a"])
    assert a.std().item() == pytest.approx(torch.nn.Linear(400, 160).weight.std().item(), rel=0.05)


def prepared(world, run, settings, stage=3):
    return prepare_job(
        Request.parse("tiny", stage, overrides=world.overrides({"run.dir": run} | settings)), 1
    )


def test_rank_and_alpha_belong_to_a_runs_identity(world, trained, unbroken, tmp_path):
    for key, value in (("train.lora_rank", 4), ("train.lora_rank", "null"), ("train.lora_alpha", 3)):
        with pytest.raises(UserError, match=f"holds another run: its {key} is"):
            prepared(world, trained("DP1"), {key: value})
    older = shutil.copytree(unbroken, tmp_path / "older")
    for file in (older / "run.json", older / "config.yaml"):
        lines = file.read_text().splitlines(keepends=True)
        file.write_text("".join(line for line in lines if "lora_" not in line))
    settings = {"train.steps": 12, "train.global_batch": 2}
    assert prepared(world, older, settings).config.train.lora is None
    with pytest.raises(UserError, match=r"its train\.lora_rank is None, not 3"):
        prepared(world, older, settings | LORA)


@pytest.mark.parametrize(
    ("stage", "settings", "notes"),
    [
        (3, LORA, []),
        (1, LORA, ["train.parts=connectors freezes the backbone: train.lora_rank, train.lora_alpha"]),
        (3, {"train.lora_alpha": 8}, ["train.lora_rank is not set: train.lora_alpha"]),
        (3, LORA | {"model.init": "null"}, ["the weights that LoRA keeps frozen are random"]),
    ],
)
def test_lora_that_would_do_nothing_is_named(world, tmp_path, stage, settings, notes):
    said = [note for note in prepared(world, tmp_path, settings, stage).notes(0) if "lora" in note.lower()]
    assert len(said) == len(notes) and all(map(str.endswith, said, notes))


def check_merges(world):
    with one_rank(world) as start:
        training = start(LORA | {"train.micro_batch_tokens": 1})
        layers = [each for each in training.trainer.sharded.model.modules() if isinstance(each, LoraLinear)]
        merge, merges = LoraLinear._matrix, []
        LoraLinear._matrix = lambda layer: merges.append(layer) or merge(layer)
        for _ in range(2):
            take_step(training, [0, 1, 2], [10, 3, 2])
        assert len(merges) == 2 * len(layers) == 2 * 24


def test_weights_are_merged_once_per_step(world):
    run_ranks(1, check_merges, world)


def check_compiled(world, precision, recompute, least_cosine):
    """Against the same steps in plain fp32. The last has no image, so nothing before the prelude trains."""
    torch.manual_seed(0)
    weights = read_arrays(world.init)
    for name, factor in plain_factors(weights, LORA["train.lora_rank"], seed=0).items():
        weights[name] = 0.02 * torch.randn_like(factor)  # A fresh `b` would give `a` no gradient.
    counters, moments = torch._dynamo.utils.counters, []
    texts = np.flatnonzero(world.corpus.lengths(np.arange(len(world.corpus))).tiles == 0)
    with one_rank(world) as start:
        for settings in ({}, {"precision": precision, "compile": True, "train.recompute": recompute}):
            training = start(LORA | settings | {"train.micro_batch_tokens": 4096, "train.lr": 1e-9})
            graphs, sharded = counters["stats"]["unique_graphs"], training.trainer.sharded
            sharded.load({"weights": {name: LazyTensor.of(each) for name, each in weights.items()}})
            for ids, depths in ((with_images(world, 12), [12] * 10 + [4, 4]), (texts[:6], [2, 9, 3] * 2)):
                take_step(training, ids, depths)
            factors = sorted(name for name in sharded.trained if ".lora." in name)
            moments.append([sharded.piece(name, "exp_avg").clone() for name in factors])
    cosine = min(torch.cosine_similarity(*pair, dim=0) for pair in zip(*moments, strict=True))
    assert cosine > least_cosine, cosine
    assert counters["stats"]["unique_graphs"] == graphs, "it recompiled"
    assert not counters["graph_break"], list(counters["graph_break"])


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize(
    ("precision", "recompute", "least_cosine"), [("bf16", "selective", 0.999), ("fp8", "none", 0.98)]
)
def test_compiled_low_precision_follows_fp32_without_recompiling(world, precision, recompute, least_cosine):
    run_ranks(1, check_compiled, world, precision, recompute, least_cosine)
