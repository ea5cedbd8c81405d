"""Fresh weights, and runs that start from Huginn, a pretrained encoder or an earlier stage."""

import json
import math
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from hive_mega import HiveModel
from hive_mega.config import BackboneConfig, ModelConfig, Request
from hive_mega.errors import UserError
from hive_mega.job.preparation import prepare_job
from hive_mega.model.fresh import fresh_weights
from hive_mega.model.weights import WHOLE
from tests.support.world import read_arrays

HUGINN = Path(__file__).parents[1] / "reference" / "huginn-tiny"
CPU = torch.device("cpu")


def job_for(world, *overrides, recipe="tiny"):
    paths = [f"data.train={world.data}", f"run.dir={world.folder / 'unused'}", "model.vision.tile_size=32"]
    return prepare_job(Request.parse(recipe, 3, overrides=[*paths, *overrides]), ranks=1)


def test_fresh_weights_have_huginns_deviations_and_silent_cues(world):
    config = ModelConfig(
        backbone=BackboneConfig(width=256, heads=4, mlp_width=512, vocab_size=512), vision=world.model.vision
    )
    weights = {name: each.read(WHOLE) for name, each in fresh_weights(config, 32, 0, CPU).items()}
    std = math.sqrt(2 / (5 * 256))
    for name, expected in {
        "core.0.mlp.fc.weight": std,
        "core.1.attn.proj.weight": std / math.sqrt(2 * 132),
    }.items():
        assert weights[name].std() == pytest.approx(
            0.9866 * expected, rel=0.02
        )  # The cut at 3 std narrows it.
        assert weights[name].abs().max() <= 3 * expected
    assert not weights["core.0.mlp.fc.weight"].equal(weights["core.1.mlp.fc.weight"])
    assert not weights["vision.mergers.0.proj.weight"].any() and weights["vision.projector.proj.weight"].any()


def test_a_fresh_adapter_can_start_near_the_identity_and_a_trained_one_stays(world):
    near = job_for(world, "model.fresh_adapter=identity").initial_weights(CPU)
    for half in ("adapter_state.weight", "adapter_input.weight"):
        assert near[half].read(WHOLE).equal(0.7 * torch.eye(96))
    job = job_for(world, "model.fresh_adapter=identity", f"model.init={world.init}")
    assert job.initial_weights(CPU)[half].read(WHOLE).equal(read_arrays(world.init)[half])
    assert "no effect, since model.init brings its adapter: model.fresh_adapter" in job.notes(0)


def test_a_huginn_folder_dictates_the_backbone(world, tmp_path):
    folder = shutil.copytree(HUGINN, tmp_path / "huginn")
    tensors = load_file(folder / "model.safetensors") | {"transformer.wte.weight": torch.randn(640, 40)}
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text()) | {
        "padded_vocab_size": 640,
        "block_size": 512,
    }
    (folder / "config.json").write_text(json.dumps(settings))
    weights = job_for(world, f"model.init={folder}").initial_weights(CPU)
    assert (
        weights["core.3.mlp.fc.weight"].read(WHOLE).equal(tensors["transformer.core_block.3.mlp.fc.weight"])
    )
    assert weights["vision.projector.proj.weight"].shape[0] == 40
    with pytest.raises(UserError, match=r"model\.backbone\.width is 40, not 60"):
        job_for(world, f"model.init={folder}", "model.backbone.width=60")


def test_a_timm_folder_gives_the_encoder_that_timm_loads_at_our_tile_size(world, tmp_path):
    shape = {"patch_size": 8, "embed_dim": 32, "num_heads": 2, "depth": 4}
    original = timm.create_model("vit_small_patch14_dinov2", img_size=64, **shape)
    timm.models._hub.save_for_hf(original, tmp_path, model_args=shape, safe_serialization=True)
    job = job_for(world, f"model.vision_init={tmp_path}")
    model = HiveModel.from_weights(job.model, job.initial_weights(CPU))
    with pytest.raises(UserError, match=r"vision_init=.* would go unused"):
        job_for(world, f"model.vision_init={tmp_path}", f"model.init={world.init}")
    theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=32)
    tiles = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    mean, std = (torch.tensor(theirs.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = theirs.forward_intermediates(
        (tiles / 255 - mean) / std, output_fmt="NLC", intermediates_only=True
    )
    torch.testing.assert_close(model.vision(tiles)[1], expected)


def test_a_stage_takes_the_shape_and_weights_of_the_one_before(world):
    job = job_for(world, f"model.init={world.init}")
    assert job.model == world.model.model_copy(update={"depth": 4})
    torch.testing.assert_close(
        {n: w.read(WHOLE) for n, w in job.initial_weights(CPU).items()}, read_arrays(world.init)
    )


def test_a_later_stage_of_the_paper_does_not_start_from_nothing(world):
    with pytest.raises(UserError, match=r"add model\.init="):
        job_for(world, "model.vision.tile_size=448", recipe="paper")


def test_the_recipes_encoder_is_not_recorded_where_it_was_not_used(world):
    job = job_for(
        world, f"model.init={world.init}", "data.max_tokens=512", "model.vision.patch_size=8", recipe="paper"
    )
    assert (job.config.model.vision_init, job.model.depth) == (None, 32)


def test_a_tokenizer_larger_than_the_model_is_refused(world):
    with pytest.raises(UserError, match="the model only 96"):
        job_for(world, "model.backbone.vocab_size=96")
