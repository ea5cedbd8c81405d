"""The fast path computes the plain model's function, and wastes nothing on the way."""

import gzip
import json
import weakref
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hive_mega import HiveModel
from hive_mega.cluster.launcher import Launch
from hive_mega.config import Request
from hive_mega.job.preparation import prepare_job
from hive_mega.kernels.linear import ResidentLinear
from hive_mega.model import vocabulary
from hive_mega.parallel.topology import connect
from hive_mega.planning.layout import Layout
from hive_mega.train.loop import Training
from tests.support.plain_hive import PlainHive
from tests.support.plain_llama import PlainLlama
from tests.support.plain_training import mean_loss
from tests.support.ranks import run_ranks
from tests.support.world import read_arrays

CUE_DEPTHS = [1, 2, 2, 3, 4, 5, 9, 10, 11, 12, 20]


@contextmanager
def one_rank(world):
    """Yields a way to start trainings in this process."""
    with connect(Launch(), Layout()) as topology:

        def start(settings):
            overrides = world.overrides({"run.dir": world.folder / "unused", "train.clip": 1e9} | settings)
            return Training(prepare_job(Request.parse("tiny", 3, overrides=overrides), 1), topology)

        yield start


def with_images(world, count):
    return np.flatnonzero(world.corpus.lengths(np.arange(len(world.corpus))).tiles)[:count]


def take_step(training, ids, depths):
    work = training.feed.work(1, np.asarray(ids), np.asarray(depths), training=True)
    return training.step(iter([work]))


def first_step_beside_plain(world, training, ids, depths):
    """The step's metrics, and each gradient (from Adam's first moment) with the plain model's."""
    metrics, sharded = take_step(training, ids, depths), training.trainer.sharded
    plain = (PlainLlama if world.model.backbone.family == "llama" else PlainHive)(
        world.model_for(training.config), read_arrays(world.init)
    )
    loss = mean_loss(plain, [world.corpus[index] for index in ids], depths, 0, 1, training.topology.device)
    loss.backward()
    expected = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in plain.weights.items()}
    actual = {
        name: sharded.piece(name, "exp_avg").cpu().view_as(each) / 0.1 for name, each in expected.items()
    }
    for name, shard in sharded.shards.items():
        if shard.index is not None:
            expected[name] = expected[name][shard.index]
    return metrics, loss.item(), actual, expected


def check_cues(world):
    vocabulary.LOGITS_PER_CHUNK = 640 * 7  # So that the loss goes in chunks.
    with one_rank(world) as start:
        for depths in (CUE_DEPTHS, [12, 30], [10, 30], [2, 1]):
            ids = [0, *with_images(world, len(depths))]
            training = start({"train.micro_batch_tokens": 4096})
            metrics, loss, actual, expected = first_step_beside_plain(world, training, ids, [7, *depths])
            assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
            for name, gradient in expected.items():
                assert (actual[name] - gradient).norm() <= 1e-4 * gradient.norm(), name
            trained = [bool(expected[f"vision.mergers.{tap}.fc.weight"].any()) for tap in range(4)]
            assert [count > 0 for count in metrics["merger_samples"].values()] == trained
        assert list(metrics["merger_samples"].values()) == [2, 0, 1, 0]
        training = start({"train.micro_batch_tokens": 4096, "model.vision.cues": "persistent"})
        ids = [0, *with_images(world, len(CUE_DEPTHS))]
        metrics, loss, actual, expected = first_step_beside_plain(world, training, ids, [7, *CUE_DEPTHS])
        assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
        for name, gradient in expected.items():
            assert (actual[name] - gradient).norm() <= 1e-4 * gradient.norm(), name
        assert list(metrics["merger_samples"].values()) == [11, 8, 10, 7]


def test_cues_enter_in_order_and_on_time_when_packed_with_deeper_samples(world):
    run_ranks(1, check_cues, world)


@pytest.mark.parametrize("depth", sorted(set(CUE_DEPTHS)))
def test_the_public_model_equals_the_equations(world, depth):
    sample, model = world.corpus[with_images(world, 1)[0]], HiveModel.from_pretrained(world.init)
    ids, state = torch.from_numpy(sample.input_ids).long(), torch.randn(len(sample.input_ids), 80)
    logits = model(ids[None], depth, state[None], torch.from_numpy(sample.tiles)).logits[0]
    scored = np.flatnonzero(sample.supervised)
    expected = PlainHive(world.model, read_arrays(world.init)).summed_loss(sample, depth, state)
    torch.testing.assert_close(-logits.log_softmax(-1)[scored - 1, ids[scored]].sum(), expected)


def check_compiled(world, precision, recompute, least_cosine):
    counters = torch._dynamo.utils.counters
    with one_rank(world) as start:
        settings = {"precision": precision, "compile": True, "train.recompute": recompute}
        training = start(settings | {"train.micro_batch_tokens": 4096})
        metrics, loss, actual, expected = first_step_beside_plain(
            world, training, with_images(world, 12), [32] * 10 + [4, 4]
        )
        assert metrics["loss"] == pytest.approx(loss, rel=0.01)
        cosines = {
            name: torch.cosine_similarity(actual[name].flatten(), gradient.flatten(), dim=0).item()
            for name, gradient in expected.items()
            if gradient.ndim == 2
        }
        assert not (low := {name: each for name, each in cosines.items() if not each > least_cosine}), low
        graphs = counters["stats"]["unique_graphs"]
        for count, depths in ((3, [2, 40, 3]), (6, [9, 1, 1, 5, 12, 7]), (1, [3])):
            take_step(training, with_images(world, count), depths)
        encoder, encoded = training.trainer.sharded.model.vision.encoder, []
        encoder.patch_embed.register_forward_pre_hook(lambda _, inputs: encoded.append(len(inputs[0])))
        tiles = world.corpus.lengths(np.arange(len(world.corpus))).tiles
        take_step(training, np.flatnonzero(tiles == 1)[:1], [3])
        assert encoded == [1]
        assert counters["stats"]["unique_graphs"] == graphs, "it recompiled"
        assert not counters["graph_break"], list(counters["graph_break"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "recompute", "least_cosine"),
    [
        ("bf16", "selective", 0.999),
        pytest.param("fp8", "none", 0.98, marks=pytest.mark.long),
        ("fp8_te", "none", 0.98),
    ],
)
def test_compiled_low_precision_follows_the_plain_model_without_recompiling(
    world, precision, recompute, least_cosine
):
    if precision == "fp8_te":
        pytest.importorskip("transformer_engine")
    run_ranks(1, check_compiled, world, precision, recompute, least_cosine)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize(("precision", "least_cosine"), [("bf16", 0.999), ("fp8", 0.98)])
def test_a_compiled_llama_follows_transformers_layers_without_recompiling(llama, precision, least_cosine):
    run_ranks(1, check_compiled, llama, precision, "none", least_cosine)


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for storage in (
            each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)
        ):
            if storage.data_ptr() not in self.live:
                self.live[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage.data_ptr())
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def check_memory(world):
    with one_rank(world) as start:

        def peak(depth, recompute="none"):
            training = start({"train.recompute": recompute, "train.micro_batch_tokens": 4096})
            with PeakMemory() as memory:
                take_step(training, with_images(world, 6), [depth] * 6)
            return memory.peak

        assert peak(40) <= 1.01 * (kept := peak(13))
        assert peak(13, "full") < peak(13, "selective") < kept


def test_memory_does_not_grow_with_depth_and_recomputation_saves_it(world):
    run_ranks(1, check_memory, world)


def check_casts(world):
    with one_rank(world) as start:
        training = start({"precision": "fp8", "train.micro_batch_tokens": 1})
        layers = [
            each for each in training.trainer.sharded.model.modules() if isinstance(each, ResidentLinear)
        ]
        products, casts = layers[0].products, []
        prepare = products.prepare
        products.prepare = lambda matrix: casts.append(matrix.clone()) or prepare(matrix)
        for _ in range(2):
            take_step(training, [0, 1, 2], [10, 3, 2])
        assert len(casts) == 2 * 2 * len(layers), "one cast for each direction in each step"
        assert not casts[0].equal(casts[len(casts) // 2]), "the second step saw the updated weight"


def test_weights_are_cast_once_per_step(world):
    run_ranks(1, check_casts, world)


def test_collectives_do_not_grow_with_depth_or_micro_batches_and_the_trace_names_the_phases(world, tmp_path):
    def events(name, depth, tokens):
        settings = {
            "depth.fixed": depth,
            "model.vision.taps": "[]",
            "train.micro_batch_tokens": tokens,
            "train.profile": 1,
            "train.steps": 1,
        }
        world.train(tmp_path / name, ranks=2, settings=settings)
        trace = json.loads(gzip.decompress((tmp_path / name / "trace-step1-rank0.json.gz").read_bytes()))
        return Counter(event["name"] for event in trace["traceEvents"])

    light, heavy = events("light", 1, 4096), events("heavy", 12, 1)
    collectives = [
        {name: count for name, count in each.items() if name.startswith("gloo:")} for each in (light, heavy)
    ]
    assert collectives[0] and collectives[0] == collectives[1]
    assert {
        "data",
        "compute",
        "communication",
        "waiting",
        "optimizer",
        "core.forward",
        "coda.backward",
    } <= heavy.keys()
