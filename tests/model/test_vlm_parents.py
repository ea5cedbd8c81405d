"""A looped SmolVLM or InternVL starts equal to its parent in transformers."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from hive_mega import HiveModel
from hive_mega.checkpoint.pretrained import open_pretrained, open_shape
from hive_mega.config import spread_taps
from hive_mega.errors import UserError
from hive_mega.model import fresh
from hive_mega.model.weights import WHOLE
from hive_mega.planning.cost import CostModel
from tests.support.vlm_parents import IMAGE_TOKEN, open_vlm, vlm_logits, vlm_parent

MATH = torch.nn.attention.SDPBackend.MATH  # The counter knows its products.
HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LARGE_INTERN = {"norm_type": "rms_norm", "use_qk_norm": True, "attention_bias": False, "layer_norm_eps": 0.1}
PARENTS = {
    "idefics3": {"kind": "idefics3"},
    "smolvlm": {"kind": "smolvlm", "vision": {"hidden_act": "gelu", "layer_norm_eps": 0.1}},
    "internvl": {"kind": "internvl", "text": {"tie_word_embeddings": True}},
    "large internvl": {
        "kind": "internvl",
        "vision": LARGE_INTERN | {"use_mean_pooling": False, "image_size": 32, "hidden_act": "gelu_new"},
        "text": {"model_type": "qwen3", "head_dim": 12},
        "downsample_ratio": 0.25,
        "tie_word_embeddings": False,
    },
}


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("vlm") for name in PARENTS}
    return {name: (folder, vlm_parent(folder, **PARENTS[name])) for name, folder in folders.items()}


@pytest.fixture
def edited(parents, tmp_path):
    def edit(name, settings=None, weights=dict, **files):
        """A copy with those dotted settings, its weights passed through that function, and those files."""
        folder, _ = parents[name]
        written = json.loads((folder / "config.json").read_text())
        for key, value in (settings or {}).items():
            section, _, key = key.rpartition(".")
            written.get(section, written)[key] = value
        for file, content in (files | {"config": written}).items():
            (tmp_path / f"{file}.json").write_text(json.dumps(content))
        save_file(weights(load_file(folder / "model.safetensors")), tmp_path / "model.safetensors")
        return tmp_path

    return edit


def prompt_for(vision):
    generator = torch.Generator().manual_seed(0)
    tiles = torch.randint(256, (2, 3, *[vision.tile_size] * 2), dtype=torch.uint8, generator=generator)
    image = [IMAGE_TOKEN] * vision.tokens_per_tile
    return torch.tensor([[3, 7, *image, 11, *image, 5, 8, 13]]), tiles


def assert_lossless(folder, parent, pixels):
    model = HiveModel.from_pretrained(folder)
    ids, tiles = prompt_for(model.config.vision)
    expected = vlm_logits(parent, ids, tiles, *pixels)
    for depth in (1, 2, 3, 7):
        torch.testing.assert_close(model(ids, depth, tiles=tiles).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", PARENTS)
def test_logits_equal_the_parents_at_every_depth(parents, name):
    assert_lossless(*parents[name], IMAGENET if "internvl" in name else HALVES)


def test_weights_may_have_the_names_of_the_model_in_memory(parents, edited):
    _, parent = parents["large internvl"]
    assert_lossless(edited("large internvl", weights=lambda _: parent.state_dict()), parent, IMAGENET)


@pytest.mark.parametrize("name", PARENTS)
def test_any_rows_of_a_weight_can_be_read_alone(parents, name):
    random = np.random.default_rng(0)
    for key, weight in open_pretrained(parents[name][0]).weights.items():
        if key.startswith("vision."):
            whole, (first, last) = weight.read(WHOLE), sorted(random.integers(weight.shape[0] + 1, size=2))
            assert whole.shape == weight.shape
            assert weight.read(slice(first, last)).equal(whole[first:last]), key


def test_mergers_have_the_projectors_size_learn_and_draw_no_encoder(parents, monkeypatch):
    monkeypatch.setattr(fresh, "create_encoder", lambda _: pytest.fail("it drew an encoder"))
    for folder, _ in parents.values():
        model = HiveModel.from_pretrained(folder)
        ids, tiles = prompt_for(model.config.vision)
        model(ids, 1, tiles=tiles).logits.square().sum().backward()
        merger, projector = (
            {name: each.shape for name, each in module.named_parameters() if each.ndim == 2}
            for module in (model.vision.mergers[0], model.vision.projector)
        )
        assert merger == projector and model.vision.mergers[0].proj.weight.grad.any()


def test_an_encoder_without_a_class_token_does_not_run_transposed(parents):
    tower = HiveModel.from_pretrained(parents["idefics3"][0]).vision
    assert all(patches.is_contiguous() for patches in tower(prompt_for(tower.config)[1])[1])


@pytest.mark.parametrize("name", PARENTS)
def test_the_planner_counts_the_towers_products(parents, name):
    model = HiveModel.from_pretrained(parents[name][0])
    config, (_, tiles) = model.config, prompt_for(model.config.vision)
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(MATH):
        model.vision(tiles[:1])
    cost = CostModel(config.backbone, None, config.vision, 8, True, True)
    class_token = 0.05 if "internvl" in name else 1e-9
    assert cost.encoder_per_tile + cost.merger_per_tile == pytest.approx(
        counter.get_total_flops(), rel=class_token
    )


@pytest.mark.parametrize(
    ("files", "pixels"),
    [
        (
            {"preprocessor_config": {"image_mean": [0.1, 0.2, 0.3], "image_std": 2}},
            ((0.1, 0.2, 0.3), (2,) * 3),
        ),
        (
            {
                "processor_config": {"image_processor": {"image_mean": 0.25, "image_std": [1, 2, 3]}},
                "preprocessor_config": {"image_mean": 0.75},
            },
            ((0.25,) * 3, (1, 2, 3)),
        ),
        ({"processor_config": {"image_seq_length": 9}}, IMAGENET),
    ],
)
def test_pixels_are_scaled_as_the_image_processor_says(edited, files, pixels):
    vision = open_shape(edited("internvl", **files)).config.vision
    assert (vision.mean, vision.std) == pixels


@pytest.mark.parametrize(
    ("kind", "processor"), [("smolvlm", "SmolVLMImageProcessor"), ("internvl", "GotOcr2ImageProcessor")]
)
def test_what_the_files_leave_out_is_as_transformers_takes_it(tmp_path, kind, processor):
    silent, spelled = tmp_path / "silent", tmp_path / "spelled"
    settings = {"scale_factor": 7} if kind == "smolvlm" else {}  # Its default does not divide its patches.
    files = {
        silent: ({"model_type": kind} | settings, {}),
        spelled: (
            transformers.AutoConfig.for_model(kind, **settings).to_dict(),
            getattr(transformers, processor)().to_dict(),
        ),
    }
    for folder, contents in files.items():
        folder.mkdir()
        for name, content in zip(("config", "preprocessor_config"), contents, strict=True):
            (folder / f"{name}.json").write_text(json.dumps(content))
    ours, theirs = (open_shape(folder).config for folder in files)
    assert (ours.vision, ours.image_token) == (theirs.vision, theirs.image_token)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("idefics3", "vision_config.hidden_act", "quick_gelu"),
        ("idefics3", "vision_config.attention_dropout", 0.1),
        ("idefics3", "vision_config.num_channels", 1),
        ("idefics3", "text_config.model_type", "mistral"),
        ("internvl", "vision_config.image_size", [24, 32]),
        ("internvl", "vision_config.patch_size", [4, 2]),
        ("internvl", "vision_config.hidden_dropout_prob", 0.1),
        ("internvl", "vision_config.projection_dropout", 0.1),
        ("internvl", "vision_config.use_mask_token", True),
        ("internvl", "vision_config.use_absolute_position_embeddings", False),
        ("internvl", "vision_feature_layer", -2),
        ("internvl", "vision_feature_select_strategy", "full"),
        ("internvl", "projector_hidden_act", "silu"),
        ("internvl", "downsample_ratio", 0.4),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(edited, name, key, value):
    with pytest.raises(UserError, match=re.escape(f"{key}={value}")):
        open_pretrained(edited(name, {key: value}))


@pytest.mark.parametrize("setting", [{"do_normalize": False}, {"do_rescale": False}, {"rescale_factor": 1}])
def test_so_is_one_of_the_image_processor(edited, setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        open_pretrained(edited("idefics3", preprocessor_config=setting))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vision_config.num_hidden_layers": 2}, r"no use for: vision_tower\.encoder\.layer\.2"),
        ({"vision_config.attention_bias": False}, r"no use for: .*k_proj\.bias"),
        ({"vision_config.use_qk_norm": True}, r"lack vision_tower.*q_norm"),
        ({"vision_config.intermediate_size": 50}, r"fc1\.weight has shape"),
    ],
)
def test_weights_that_do_not_fit_the_settings_are_refused(edited, settings, message):
    with pytest.raises(UserError, match=message):
        HiveModel.from_pretrained(edited("internvl", settings))


def test_default_taps_rise_evenly_to_the_last_block():
    assert spread_taps(24) == (6, 12, 18, 24)
    for blocks in range(1, 257):
        taps = spread_taps(blocks)
        assert len(taps) == min(4, blocks) and taps[-1] == blocks and np.ptp(np.diff((0, *taps))) <= 1


@pytest.mark.long
@torch.no_grad()
def test_the_real_smolvlm_is_kept_whole(real_data):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    with Image.open(min(real_data.rglob("*.jpg"))) as photo:
        inputs = processor(text=text, images=[photo], return_tensors="pt")
    expected, model = open_vlm(name)(**inputs).logits, HiveModel.from_pretrained(name)
    tiles = ((inputs.pixel_values[0] + 1) * 127.5).round().byte()
    for depth in (1, 2, 5):
        logits = model(inputs.input_ids, depth, tiles=tiles).logits
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)
