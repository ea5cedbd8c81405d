"""The planner knows Muon's matrices from the settings alone, and what they cost."""

import numpy as np
import pytest

from hive_mega.config import ModelConfig, load_config
from hive_mega.job.planner import planner_for
from hive_mega.model.hive import HiveModel
from hive_mega.model.lora import add_factors
from hive_mega.model.matrices import is_matrix
from hive_mega.model.weights import shapes_of
from hive_mega.parallel.exchange import scattered_matrices
from hive_mega.planning.hardware import H100_FP8
from hive_mega.planning.layout import Layout
from hive_mega.planning.muon import ROUND_ELEMENTS
from hive_mega.planning.order import Lengths
from hive_mega.predict.muon import muon_bytes
from hive_mega.predict.predictor import Predictor
from tests.support.plain_llama import SHAPE
from tests.support.world import as_overrides


def paper(*settings):
    return load_config("paper", 3, None, ["model.init=null", "precision=fp8", *settings])


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["train.parts=connectors"],
        [*as_overrides(SHAPE), "train.lora_rank=4", "train.parts=all_but_encoder"],
    ],
)
def test_its_matrices_are_the_models(settings):
    config = load_config("tiny", 3, None, ["train.optimizer=muon", "model.backbone.vocab_size=64", *settings])
    model = HiveModel.on_meta(ModelConfig(backbone=config.model.backbone, vision=config.model.vision))
    traits = add_factors(model, *config.train.lora) if config.train.lora else model.traits()
    planner = planner_for(config, layout := Layout(3, 2, 2), H100_FP8)
    for stage, weights in enumerate(planner.weights):
        actual = [
            each.matrix
            for name, shape in shapes_of(model.state_dict()).items()
            if is_matrix(name, shape, traits[name]) and traits[name].trains(config.train)
            if stage in planner.placement.stages_of(traits[name].part, traits[name].block)
            for each in scattered_matrices(name, shape, traits[name], layout)
        ]
        planned = [each for shares in weights.muon_rounds for share in shares for each in share]
        assert sorted(planned) == sorted(actual)


@pytest.mark.parametrize("layout", [Layout(1), Layout(8), Layout(4, 2), Layout(64)], ids=str)
def test_rounds_are_bounded_and_even(layout):
    [weights] = planner_for(paper("train.optimizer=muon"), layout, H100_FP8).weights
    rounds = weights.muon_rounds
    assert (
        max(sum(each.returned for each in share) for shares in rounds for share in shares) <= ROUND_ELEMENTS
    )
    assert 0 < muon_bytes(weights) < 2 * 2**30
    flop = np.array([[sum(each.flop for each in share) for share in shares] for shares in rounds])
    dearest = max(each.flop for share in rounds[0] for each in share)
    assert flop.max(axis=1).sum() <= max(dearest, 1.2 * flop.sum() / layout.ranks)


def test_on_64_h100s_it_is_planned_to_add_under_3_percent_and_to_save_a_moment():
    lengths = Lengths(*(np.full(256, each) for each in (1000, 300, 2)))
    adam, muon = (
        Predictor(paper(f"train.optimizer={name}", "depth.fixed=33"), Layout(64), H100_FP8).predict(
            [lengths], replicas=1
        )
        for name in ("torch", "muon")
    )
    assert 1.02 < muon.seconds / adam.seconds < 1.03
    assert adam.memory_bytes - muon.memory_bytes == pytest.approx(4 * 3.7e9 / 64, rel=0.02)
