"""The model is written once, and a user's rule for the state works wherever the model does."""

import json
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hive_mega import Generator, HiveModel, Rule, UserError, cli, register, run_training
from hive_mega.checkpoint.export import export_model
from hive_mega.generate.batch import Batch
from hive_mega.kernels.linear import Projection, ResidentLinear
from hive_mega.model import rules
from hive_mega.model.traits import Split, Splittable
from hive_mega.seeds import Stream, derive_seed
from tests.support.decoding import passed_singly
from tests.support.plain_hive import PlainHive
from tests.support.plain_training import train_plainly
from tests.support.ranks import run_ranks
from tests.support.world import read_arrays, read_metrics
from tests.train.test_fast_path import one_rank, take_step, with_images

EXAMPLE = Path(__file__).parents[2] / "examples" / "gated_state.py"
GATED = {"model.rule": "Gate", "run.seed": 8, "train.lr": 0.01}
FRESH_GATE = {"rule.keep.weight": torch.zeros(80, 160), "rule.keep.bias": torch.full((80,), -3.0)}


class PlainGatedHive(PlainHive):
    def __init__(self, config, weights):
        super().__init__(config, FRESH_GATE | weights)

    def next_state(self, state, proposal):
        by_state, by_proposal = self.weights["rule.keep.weight"].chunk(2, dim=1)
        logits = state @ by_state.T + proposal @ by_proposal.T + self.weights["rule.keep.bias"]
        return proposal + (state - proposal) / (1 + (-logits).exp())


def example(command):
    import_module("examples.gated_state").main(command)


@pytest.fixture(scope="module")
def gated(world, tmp_path_factory):
    import_module("examples.gated_state")
    run = tmp_path_factory.mktemp("gated")
    run_ranks(4, example, world.command(run, 3, GATED | {"parallel.tensor": 2, "parallel.pipeline": 2}))
    return run


def test_the_example_trains_on_tp2_pp2_and_resumes_on_one_rank_as_plain_training_does(world, gated, tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) <= 40
    resumed = shutil.copytree(gated, tmp_path / "run", ignore=shutil.ignore_patterns("step-00000004"))
    run_ranks(1, example, world.command(resumed, 3, GATED | {"parallel.tensor": 1, "parallel.pipeline": 1}))
    history, weights = train_plainly(world, world.config(3, GATED), PlainGatedHive)
    for run in (gated, resumed):
        curve = [(line["loss"], line["grad_norm"]) for line in read_metrics(run)]
        torch.testing.assert_close(torch.tensor(curve), torch.tensor(history), rtol=1e-4, atol=0)
        for name, start in FRESH_GATE.items():
            assert (read_arrays(run)[name] - weights[name]).norm() < 2e-3 * (weights[name] - start).norm()


def decoded_loss(model, sample, depth, state):
    """The prompt at once, and the last two tokens through the cache."""
    ids = sample.input_ids
    prompt = type(sample)(ids[:-2], sample.supervised[:-2], sample.tiles)
    batch = Batch(model, [prompt], state, depth, room=[2])
    hidden = [batch.prefill(depth).hidden, *passed_singly(batch, ids[-2:].tolist(), [depth] * 2)]
    return summed_loss(model.vocabulary.logits(torch.cat(hidden)), sample)


def summed_loss(logits, sample):
    scored = np.flatnonzero(sample.supervised)
    return -logits.log_softmax(-1)[scored - 1, sample.input_ids[scored]].sum()


def test_its_export_generates_what_the_equations_give(world, gated, tmp_path):
    export_model(gated, tmp_path / "export")
    model, sample = Generator.from_pretrained(tmp_path / "export").engine.model, world.corpus[1]
    state = torch.randn(len(sample.input_ids), 80, generator=torch.Generator().manual_seed(0))
    expected = PlainGatedHive(world.model, read_arrays(gated)).summed_loss(sample, 5, state)
    torch.testing.assert_close(decoded_loss(model, sample, 5, state), expected.detach())
    with pytest.raises(UserError, match=r"would lose model\.rule=Gate"):
        export_model(gated, tmp_path / "backbone", backbone_only=True)


def test_a_checkpoint_opens_only_in_a_program_that_has_registered_its_rule(gated, monkeypatch):
    words = ["generate", gated, "--prompt", "red", "--max-new-tokens", "2"]
    assert subprocess.run([sys.executable, EXAMPLE, *words], capture_output=True).returncode == 0
    monkeypatch.setattr(rules, "_registered", {})
    with pytest.raises(UserError, match=r"model\.rule=Gate is not registered"):
        HiveModel.from_pretrained(gated)


def test_a_model_without_a_rule_stores_no_word_of_one(world):
    assert "rule" not in json.loads((world.init / "zarr.json").read_bytes())["attributes"]["record"]["model"]


def rule_with(forward=lambda self, state, proposal: proposal, **members):
    def create(self, width):
        Rule.__init__(self)
        for name, member in members.items():
            setattr(self, name, member(width) if callable(member) else member)

    return register(type("Odd", (Rule,), {"__init__": create, "forward": forward, "__module__": __name__}))


def scale(width, trained=True):
    return nn.Parameter(torch.zeros(width), trained)


@pytest.mark.parametrize(
    ("members", "fault"),
    [
        ({"k": lambda _: nn.Buffer(torch.ones(1))}, "keeps a tensor in k"),
        ({"k": torch.ones}, "keeps a tensor in k"),
        ({"k": lambda _: nn.Parameter(torch.tensor(1.0))}, "a shape such as"),
        ({"k": lambda width: nn.Parameter(torch.arange(width), False)}, "floating-point"),
        ({"k": lambda width: nn.ModuleList([nn.Linear(width, 2)] * 2)}, "two names"),
        ({"k": scale, "role": "connector"}, "sets a role"),
        ({"k": scale, "decayed": ["kk"]}, r"rule\.kk is declared"),
        ({"k": lambda _: torch.ones(1).item()}, r"fails at .*test_changing_the_model.py:\d+: RuntimeError"),
        ({"forward": Rule.forward}, "needs a forward"),
        ({"forward": lambda _, s, p: p[:, :3]}, r"into \(16, 3\)"),
        ({"forward": lambda _, s, p: s.add_(p)}, "in place"),
        ({"k": scale, "forward": lambda self, s, p: p + self.k * nn.functional.dropout(s)}, "at random"),
        ({"k": scale, "forward": lambda self, s, p: p + self.k * s.mean(0)}, "mixes its tokens"),
    ],
)
def test_an_unsound_rule_is_refused_before_any_work(world, tmp_path, members, fault):
    rule_with(**members)
    with pytest.raises(SystemExit, match=fault):
        cli.main(world.command(tmp_path / "run", 3, {"model.rule": "Odd"}))
    assert not (tmp_path / "run").exists()


def test_a_run_keeps_its_rule_and_a_name_its_class(world, gated):
    with pytest.raises(SystemExit, match=r"model\.rule is Gate, not None"):
        cli.main(world.command(gated, 3, GATED | {"model.rule": "null", "train.steps": 5}))
    with pytest.raises(UserError, match="has registered a Gate already"):
        register(type("Gate", (Rule,), {"__module__": __name__}))


def check_edited_class(world, run, export):
    from transformers import AutoModelForCausalLM

    for members in ({}, {"keep": lambda width: nn.Linear(2 * width, 1)}):
        rules._registered["Gate"] = rule_with(**members)
        with pytest.raises(UserError, match=r"not the one that was saved: rule\.keep\.bias was \(80,\)"):
            HiveModel.from_pretrained(run)
        with pytest.raises(UserError, match="not the one that was saved"):
            run_training("tiny", 3, {"run.dir": run, "train.steps": 5})
    rules._registered["Gate"] = rule_with(keep=lambda width: nn.Linear(2 * width, width), more=scale)
    with pytest.raises(UserError, match=r"rule\.more"):
        AutoModelForCausalLM.from_pretrained(export)


def test_weights_do_not_load_into_a_class_that_was_edited_since(world, gated, tmp_path):
    export_model(gated, tmp_path / "export")
    run_ranks(1, check_edited_class, world, shutil.copytree(gated, tmp_path / "run"), tmp_path / "export")


class Squashed(Projection):
    def forward(self, x):
        return super().forward(x).tanh()


@register
class Wide(Rule, Splittable):
    """Split as a whole, with a layer on three dimensions and one of its own kind."""

    decayed = ("mix.weight",)

    def __init__(self, width):
        super().__init__()
        self.mix, self.out = Projection(width, 32), Squashed(32, width)

    def forward(self, state, proposal):
        hidden = self.mix(torch.stack([state, proposal], dim=1)).sum(1)
        return nn.functional.linear(hidden.tanh(), self.out.weight)

    def splits(self):
        units = torch.arange(32).view(1, -1, 1)
        return {"mix.weight": Split(0, units), "out.weight": Split(1, units)}


def train_wide(command):
    cli.main(command)  # Unpickling this function has imported the rule.


def test_a_rule_that_declares_its_splits_trains_alike_on_tp2(world, tmp_path):
    for ranks in (1, 2):
        settings = {"model.rule": "Wide", "parallel.tensor": ranks, "train.steps": 2}
        run_ranks(ranks, train_wide, world.command(tmp_path / str(ranks), 3, settings))
    alone, split = ([line["grad_norm"] for line in read_metrics(tmp_path / name)] for name in "12")
    assert split == pytest.approx(alone, rel=1e-4)
    model = Generator.from_pretrained(tmp_path / "2").engine.model
    assert (type(model.rule.mix), type(model.rule.out)) == (ResidentLinear, Squashed)
    assert [
        traits.decays for traits in HiveModel.on_meta(model.config).traits().values() if traits.part == "rule"
    ] == [True, False]


def check_edits(world):
    [index], depth = with_images(world, 1), 5
    sample, model = world.corpus[index], HiveModel.from_pretrained(world.init).requires_grad_(False)
    generator = torch.Generator().manual_seed(derive_seed(0, Stream.STATES, 1, 0))
    state = model.draw_state((len(sample.input_ids),), generator)
    ids, tiles, losses = torch.from_numpy(sample.input_ids).long(), torch.from_numpy(sample.tiles), set()
    with one_rank(world) as start:
        for step in ("embed", "drive", "iterate", "read_out"):
            written = getattr(HiveModel, step)
            setattr(HiveModel, step, lambda *inputs, written=written: written(*inputs).roll(1, -1))
            loss = summed_loss(model(ids[None], depth, state[None], tiles).logits[0], sample).item()
            trained = take_step(start({}), [index], [depth])["loss"] * sample.supervised.sum()
            assert [trained, decoded_loss(model, sample, depth, state)] == pytest.approx([loss] * 2, rel=1e-5)
            losses.add(round(loss, 2))
    assert len(losses) == 4


def test_an_edit_to_any_step_changes_the_forward_pass_training_and_decoding_alike(world):
    run_ranks(1, check_edits, world)
