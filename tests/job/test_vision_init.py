"""`model.vision_init` under a recipe that was written for another encoder, and the encoder of a VLM."""

import pytest
import timm
import torch

from hive_mega import HiveModel
from hive_mega.config import Request
from hive_mega.errors import UserError
from hive_mega.job.preparation import prepare_job
from hive_mega.job.starting_weights import fitted_config
from hive_mega.model.weights import WHOLE
from tests.support.parents import text_parent
from tests.support.vlm_parents import vlm_parent

CPU = torch.device("cpu")


def job_for(world, *overrides):
    paths = [f"data.train={world.data}", f"run.dir={world.folder / 'unused'}", "model.vision.tile_size=32"]
    return prepare_job(Request.parse("tiny", 3, overrides=[*paths, *overrides]), ranks=1)


def timm_folder(folder, patch_size, blocks):
    shape = {"patch_size": patch_size, "embed_dim": 16, "num_heads": 2, "depth": blocks}
    encoder = timm.create_model("vit_tiny_patch16_224", **shape)
    timm.models._hub.save_for_hf(encoder, folder, model_args=shape, safe_serialization=True)
    return folder


@pytest.mark.parametrize(
    ("recipe", "patch_size", "blocks", "given", "tile_size", "taps"),
    [
        ("small", 16, 12, [], 448, (3, 6, 9, 12)),
        ("tiny", 14, 3, [], 56, (1, 2, 3)),
        ("tiny", 16, 6, [], 64, (1, 2, 3, 4)),
        ("tiny", 14, 6, ["model.vision.tile_size=84", "model.vision.taps=[6]"], 84, (6,)),
    ],
)
def test_tiles_and_taps_are_the_users_or_the_recipes_or_the_nearest_that_fit(
    tmp_path, recipe, patch_size, blocks, given, tile_size, taps
):
    encoder = timm_folder(tmp_path, patch_size, blocks)
    request = Request.parse(recipe, 3, overrides=[f"model.vision_init={encoder}", *given])
    vision = fitted_config(request, None, {}).model.vision
    assert (vision.tile_size, vision.taps) == (tile_size, taps)


def test_the_users_taps_must_fit_the_encoder_and_need_not_fit_the_recipes(world, tmp_path):
    encoder = f"model.vision_init={timm_folder(tmp_path, 8, 6)}"
    assert job_for(world, encoder, "model.vision.taps=[5]").model.vision.taps == (5,)
    with pytest.raises(UserError, match="past the encoder's 6 blocks"):
        job_for(world, encoder, "model.vision.taps=[7]")


@pytest.mark.parametrize("kind", ["idefics3", "internvl"])
def test_a_vlm_lends_its_encoder(world, tmp_path, kind):
    parent = vlm_parent(tmp_path, kind, vision={"image_size": 32, "patch_size": 8})
    job = job_for(world, f"model.vision_init={tmp_path}")
    tower = HiveModel.from_weights(job.model, job.initial_weights(CPU)).vision
    assert (tower.config.family, tower.config.merge, tower.config.taps) == ("hive", 2, (1, 2, 3))
    tiles = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    mean, std = (torch.tensor(each)[:, None, None] for each in (tower.config.mean, tower.config.std))
    theirs = parent.model.vision_tower if kind == "internvl" else parent.model.vision_model
    expected = theirs((tiles / 255 - mean) / std).last_hidden_state[:, -16:]
    torch.testing.assert_close(tower(tiles)[0], tower.projector(expected), rtol=0, atol=1e-4)


def test_a_lent_encoder_takes_another_tile_size(world, tmp_path):
    vlm_parent(tmp_path, "smolvlm", vision={"image_size": 27, "patch_size": 8})
    weights = job_for(world, f"model.vision_init={tmp_path}").initial_weights(CPU)
    assert weights["vision.encoder.pos_embed"].read(WHOLE).shape == (1, 16, 33)


def test_a_model_without_an_encoder_is_refused(world, tmp_path):
    text_parent(tmp_path)
    with pytest.raises(UserError, match="is no timm ViT, SmolVLM or InternVL"):
        job_for(world, f"model.vision_init={tmp_path}")
