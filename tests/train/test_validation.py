"""What validation shows of the loop, against the plain model, in runs with a ramp and persistent cues."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hive_mega import Decoding, Generator, HiveModel
from hive_mega.checkpoint.export import export_model
from hive_mega.checkpoint.format import list_checkpoints, step_of
from hive_mega.data.encoding.sample import Sample
from hive_mega.model.weights import truncated_normal
from hive_mega.seeds import Stream, derive_seed
from tests.parallel.test_layouts import assert_matches
from tests.support.plain_hive import PlainHive
from tests.support.plain_training import train_plainly
from tests.support.world import read_arrays, read_metrics

DEPTH = 6
SETTINGS = {"model.vision.cues": "persistent", "depth.ramp": 0.75, "depth.least": 2}
SETTINGS |= {"valid.probes": 4, "valid.answers": 3, "run.seed": 3}
LAYOUTS = {"DP1": (1, {}), "TP2xPP2": (4, {"parallel.tensor": 2, "parallel.pipeline": 2}), "DP3": (3, {})}


@pytest.fixture(
    scope="module",
    params=["TP2xPP2", *(pytest.param(name, marks=pytest.mark.long) for name in ("DP1", "DP3"))],
)
def run(request, world, tmp_path_factory):
    folder, (ranks, layout) = tmp_path_factory.mktemp("run"), LAYOUTS[request.param]
    world.train(folder, ranks, 3, SETTINGS | layout)
    return folder


@pytest.fixture
def plain(world, run):
    return PlainHive(world.model_for(world.config(3, SETTINGS)), read_arrays(run))


def held_out(world, count):
    return [world.corpus[index] for index in world.corpus.order(3).ids(0, count)]


def first_state(slot, tokens):
    generator = torch.Generator().manual_seed(derive_seed(3, Stream.STATES, 0, slot))
    return truncated_normal((tokens, 80), math.sqrt(2 / 5), torch.device("cpu"), generator)


def test_the_run_equals_plain_training(world, run):
    assert_matches(world, run, *train_plainly(world, world.config(3, SETTINGS)))
    depths = [line["mean_depth"] for line in read_metrics(run)]
    assert depths[0] == 2 and depths[-1] > 5


@torch.no_grad()
def test_the_probes_are_the_plain_models(world, run, plain):
    loop, samples, states = read_metrics(run)[-1]["loop"], held_out(world, 4), []

    def loss(without):
        total = 0
        for slot, sample in enumerate(samples):
            total += plain.summed_loss(
                sample, DEPTH, first_state(slot, len(sample.input_ids)), without=without
            )
            states.append(torch.stack(plain.states))
        return total.item() / sum(sample.supervised.sum() for sample in samples)

    whole = loss(None)
    assert (loop["depth"], loop["loss"]) == (DEPTH, pytest.approx(whole, rel=1e-5))
    path = torch.cat(states, dim=1)[:DEPTH]
    changes, sizes = path.diff(dim=0).norm(dim=-1) / path[1:].norm(dim=-1), path[1:].norm(dim=-1) / 80**0.5
    assert [*loop["state_change"].values()] == pytest.approx(changes.mean(1).tolist(), rel=1e-3)
    assert [*loop["state_size"].values()] == pytest.approx(sizes.mean(1).tolist(), rel=1e-3)
    rises = {name: loss(name) - whole for name in ("state", "cue_1", "cue_2", "cue_3", "cue_4")}
    assert min(map(abs, rises.values())) > 2e-5
    assert {name: each - loop["loss"] for name, each in loop["loss_without"].items()} == pytest.approx(
        rises, abs=1e-5
    )


@torch.no_grad()
def test_the_answers_are_greedy_decodings_and_reach_tensorboard(world, run, plain):
    shown, tokenizer = read_metrics(run)[-1]["valid_answers"], world.corpus.tokenizer
    for slot, (sample, texts) in enumerate(zip(held_out(world, 3), shown, strict=True)):
        start = sample.supervised.argmax()
        ids, state = sample.input_ids[:start], first_state(slot, start + 32)
        while len(ids) < start + 32:
            plain.summed_loss(Sample(ids, np.ones(len(ids), bool), sample.tiles), DEPTH, state[: len(ids)])
            if (token := plain.last_logits[-1].argmax().item()) in (
                *tokenizer.stop_ids,
                tokenizer.special.image,
            ):
                break
            ids = np.append(ids, ids.dtype.type(token))
        assert texts["given"] == tokenizer.decode(ids[start:].tolist())
        assert tokenizer.decode(sample.input_ids[start:].tolist()).startswith(texts["expected"])
    assert any(len(texts["given"]) > 8 for texts in shown)
    [event] = EventAccumulator(str(run / "tensorboard")).Reload().Tensors("valid_answers/1")
    assert f"expected\n\n    {shown[0]['expected']}\n" in event.tensor_proto.string_val[0].decode()


@torch.no_grad()
def test_generation_and_an_export_keep_the_cues_too(world, run, plain, tmp_path):
    export_model(run, export := tmp_path / "export", dtype=torch.float32)
    sample = next(each for each in held_out(world, 24) if len(each.tiles))
    engine = Generator.from_pretrained(run).engine
    ids, state = torch.from_numpy(sample.input_ids).long(), engine.initial_states(0)[: len(sample.input_ids)]
    for depth, without in ((2, None), (7, "state"), (7, None)):
        expected = plain.summed_loss(sample, depth, state, without=without).item()
        [found] = engine.likelihoods([sample], Decoding(depth=depth), without_state=bool(without))
        assert -found.log_probability == pytest.approx(expected, rel=1e-5)
    logits = HiveModel.from_pretrained(export)(
        ids[None], 7, state[None], torch.from_numpy(sample.tiles)
    ).logits
    torch.testing.assert_close(logits[0], plain.last_logits, rtol=1e-4, atol=1e-4)


def test_the_best_checkpoint_outlives_later_ones_and_a_resume(world, tmp_path):
    settings = {"checkpoint.keep_best": True, "checkpoint.keep": 1, "checkpoint.every": 100, "valid.every": 1}
    settings |= {"valid.depths": "[1,5]", "valid.samples": 2, "train.schedule": "constant"}
    world.train(tmp_path / "run", 1, 3, settings | {"train.steps": 2})
    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    # Too high a rate, so that the loss rises again.
    losses = [line["valid_loss"]["5"] for line in world.train(run, 1, 3, settings | {"train.lr": 0.1})]
    best = 1 + int(np.argmin(losses))
    assert best < 4 and step_of((run / "best").resolve()) == best
    assert json.loads((run / "best" / "best.json").read_text())["loss"] == min(losses)
    assert {*map(step_of, list_checkpoints(run))} == {best, 2, 4}
    assert HiveModel.from_pretrained(run / "best").config.depth == DEPTH
