"""Runs that start from a model in transformers' format."""

import numpy as np
import pytest
import torch

from hive_mega import HiveModel, UserError, cli
from hive_mega.config import Request
from hive_mega.job.preparation import prepare_job
from tests.support.parents import text_parent
from tests.support.ranks import run_ranks
from tests.support.world import read_arrays, read_metrics

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    return folder, text_parent(folder, "qwen2", max_position_embeddings=8192)


def settings_for(world, init, run):
    return [f"model.init={init}", f"data.train={world.data}", f"run.dir={run}", "model.vision.tile_size=32"]


def job_for(world, init, *overrides, recipe="tiny", stage=3):
    settings = [*settings_for(world, init, world.folder / "unused"), *overrides]
    return prepare_job(Request.parse(recipe, stage, overrides=settings), ranks=1)


def blocks(job):
    return job.model.backbone.prelude_blocks, job.model.backbone.core_blocks, job.model.backbone.coda_blocks


def test_the_user_places_the_loop_and_a_shipped_recipe_does_not(world, parent, tmp_path):
    assert blocks(job_for(world, parent[0])) == (2, 2, 1)
    (recipe := tmp_path / "own.yaml").write_text(
        "model: {vision: {patch_size: 8}, backbone: {coda_blocks: 2}}"
    )
    assert blocks(job_for(world, parent[0], recipe=recipe)) == (2, 1, 2)
    job, ids = job_for(world, parent[0], "model.backbone.core_blocks=4"), torch.arange(40)[None]
    model = HiveModel.from_weights(job.model, job.initial_weights(CPU))
    assert blocks(job) == (0, 4, 1)
    torch.testing.assert_close(model(ids, 3).logits, parent[1](ids).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("model.backbone.core_blocks=6", "5 layers do not split by model.backbone.core_blocks=6"),
        ("model.backbone.rope_base=5", "rope_base is 10000.0, not 5.0"),
        ("model.backbone.family=huginn", "Huginn has no choice of key_heads"),
        ("data.max_tokens=9000", "past model.backbone.context=8192"),
    ],
)
def test_what_does_not_suit_the_parent_is_refused(world, parent, setting, named):
    with pytest.raises(UserError, match=named):
        job_for(world, parent[0], setting)


def test_a_frozen_adapter_and_a_fresh_encoder_are_named(world, parent):
    notes = "\n".join(job_for(world, parent[0], stage=1).notes(0))
    assert "loop stays unused" in notes and "see model.vision_init" in notes


def test_it_trains_from_the_parents_loss_and_then_keeps_its_loop(world, parent, tmp_path):
    settings = [*settings_for(world, parent[0], tmp_path), "train.steps=2", "train.global_batch=24"]
    job = job_for(world, parent[0], "model.backbone.core_blocks=3")
    tower, total, count = HiveModel.from_weights(job.model, job.initial_weights(CPU)).vision, 0, 0
    for sample in map(world.corpus.__getitem__, range(24)):
        ids = torch.from_numpy(sample.input_ids).long()
        x, labels = (
            parent[1].get_input_embeddings()(ids),
            ids.where(torch.from_numpy(sample.supervised), -100),
        )
        if len(sample.tiles):
            x[ids == job.model.image_token] = tower(torch.from_numpy(sample.tiles))[0].detach()
        total += parent[1](inputs_embeds=x[None], labels=labels[None]).loss.item() * np.sum(sample.supervised)
        count += np.sum(sample.supervised)

    run_ranks(1, cli.main, ["train", "--recipe=tiny", "--stage=3", *settings, "model.backbone.core_blocks=3"])
    assert read_metrics(tmp_path)[0]["loss"] == pytest.approx(total / count, rel=1e-5)
    weights = read_arrays(tmp_path)
    assert weights["adapter_state.proj.weight"].any() and weights["vision.mergers.0.proj.weight"].any()
    assert blocks(job_for(world, tmp_path)) == (1, 3, 1)
    with pytest.raises(UserError, match="core_blocks is 3, not 2"):
        job_for(world, tmp_path, "model.backbone.core_blocks=2")
    with pytest.raises(UserError, match="cannot be moved"):
        HiveModel.from_pretrained(tmp_path, core_blocks=2)
