"""The planner's formulas for LoRA, against counts of the model's own parameters."""

import numpy as np
import pytest

from hive_mega import HiveModel
from hive_mega.config import ModelConfig, load_config
from hive_mega.job.planner import planner_for
from hive_mega.model.lora import add_factors
from hive_mega.planning.depths import draw_depths
from hive_mega.planning.hardware import H100
from hive_mega.planning.layout import Layout
from hive_mega.planning.order import Lengths
from tests.planning.test_planning import drawing, paper_planner
from tests.support.plain_llama import SHAPE
from tests.support.world import as_overrides

LORA = "train.lora_rank=64"
LLAMA = [*as_overrides(SHAPE), "model.backbone.width=3072", "model.backbone.head_width=128"]


def counter(config):
    """Counts the parameters that train, or are frozen, and have a word in their name."""
    model = HiveModel.on_meta(ModelConfig(backbone=config.model.backbone, vision=config.model.vision))
    traits = add_factors(model, *config.train.lora)
    return lambda word="", trains=True: sum(
        weight.numel()
        for name, weight in model.named_parameters()
        if word in name and traits[name].trains(config.train) == trains
    )


@pytest.mark.parametrize("shape", [[], LLAMA], ids=["huginn", "llama"])
def test_the_planner_counts_the_factors_and_their_arithmetic(shape):
    config = load_config("paper", 3, None, [LORA, "train.parts=all_but_encoder", *shape])
    count, planner = counter(config), planner_for(config, Layout(), H100)
    assert planner.weights[0].trained == pytest.approx(count(), rel=1e-3)

    # Beyond a frozen backbone: two products with each factor, and one for the adapter's gradient.
    frozen = paper_planner(Layout(), "train.parts=connectors", *shape)
    lengths, depths = Lengths(*np.array([[1000], [300], [1]])), np.array([20])
    factors = count("prelude.") + 8 * count("core.") + count("coda.")
    added = planner.cost.training(lengths, depths) - frozen.cost.training(lengths, depths)
    # Attention's backward pass is scaled with its block's.
    assert added / 1000 == pytest.approx(4 * factors + 2 * 8 * count("adapter"), rel=0.02)


def test_the_figures_of_the_papers_model_with_lora():
    count = counter(load_config("paper", 3, None, [LORA]))
    assert [round(each / 1e6) for each in (count(".lora."), count(), count(trains=False))] == [49, 601, 3509]
    cost, samples = paper_planner(Layout(), LORA).cost, 4096
    depths = draw_depths(drawing("per_sample", samples), 0)
    one, two = (
        cost.training(Lengths(*np.tile([[1000], [1000], [tiles]], samples)), depths).mean()
        for tiles in (1, 2)
    )
    assert (2 * one - two) / 1000 / 1e9 == pytest.approx(145, abs=0.6)


@pytest.mark.parametrize("precision", ["precision=bf16", "precision=fp8"])
def test_only_with_lora_does_one_gpu_have_room_for_the_papers_longest_sample(precision):
    in_full, with_lora = (paper_planner(Layout(), precision, *more).budget.tokens for more in ([], [LORA]))
    assert in_full < load_config("paper", 3).data.max_tokens < with_lora
