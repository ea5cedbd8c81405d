"""A looped Llama or Qwen starts equal to its parent in transformers, or is refused by the setting's name."""

import json
import shutil
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hive_mega import HiveModel, UserError
from hive_mega.checkpoint import files
from hive_mega.data.encoding.sample import Sample
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.engine import Engine
from hive_mega.model.retrofit import STACKS, choose_blocks
from hive_mega.model.weights import LazyTensor, concatenated
from tests.support.parents import text_parent

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FIRST_CONTEXT = {"original_max_position_embeddings": 64}
PARENTS = {
    "llama": ("llama", {}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama3": (
        "llama",
        {"rope_scaling": LLAMA3 | FIRST_CONTEXT, "head_dim": 20, "tie_word_embeddings": True},
    ),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.5}, "num_hidden_layers": 1}),
    "dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "num_hidden_layers": 2}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1, "rope_theta": 1e6, "tie_word_embeddings": True}),
    "yarn": ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0} | FIRST_CONTEXT}),
    "qwen3": ("qwen3", {"head_dim": 14, "hidden_size": 50, "rms_norm_eps": 1e-2, "vocab_size": 333}),
    "biased qwen3": ("qwen3", {"head_dim": 8, "attention_bias": True, "num_key_value_heads": 3}),
}
IDS = torch.randint(333, (2, 150), generator=torch.Generator().manual_seed(0))


def as_prompt(ids):
    return Sample(ids.numpy(), np.zeros(len(ids), bool), np.empty(0, np.uint8))


def continuations(model, prompts, **decoding):
    grown = dict(
        Engine(model).continue_all([*map(as_prompt, prompts)], Decoding(max_new_tokens=8, **decoding))
    )
    return [grown[index] for index in range(len(prompts))]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, text_parent(folder, "qwen2")


@pytest.fixture
def edited(qwen, tmp_path):
    def edit(changes):
        shutil.copytree(qwen[0], tmp_path, dirs_exist_ok=True)
        file = tmp_path / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        return tmp_path

    return edit


@pytest.mark.parametrize("name", PARENTS)
def test_the_start_is_lossless(name, tmp_path, one_thread):
    parent = text_parent(tmp_path, PARENTS[name][0], **PARENTS[name][1])
    model = HiveModel.from_pretrained(tmp_path).requires_grad_(False)
    for depth in (1, 2, 7):
        torch.testing.assert_close(model(IDS, depth).logits, parent(IDS).logits, rtol=0, atol=1e-4)
    prompts = [IDS[0, :70], IDS[1, :9]]
    for prompt, grown in zip(prompts, continuations(model, prompts, depth=3), strict=True):
        ids = torch.cat([prompt, torch.tensor(grown.tokens)])
        assert parent(ids[None]).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == grown.tokens


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, (2, 2, 1)),
        ({"core_blocks": 5}, (0, 5, 0)),
        ({"core_blocks": 1}, (3, 1, 1)),
        ({"prelude_blocks": 1}, (1, 3, 1)),
        ({"prelude_blocks": 4}, (4, 1, 0)),
        ({"prelude_blocks": 0, "coda_blocks": 3}, (0, 2, 3)),
    ],
)
def test_the_loop_may_lie_anywhere(qwen, chosen, expected):
    model = HiveModel.from_pretrained(qwen[0], **chosen).requires_grad_(False)
    assert (len(model.prelude), len(model.core), len(model.coda)) == expected
    torch.testing.assert_close(model(IDS, 3).logits, qwen[1](IDS).logits, rtol=0, atol=1e-4)


def test_any_choice_that_leaves_a_core_keeps_all_layers():
    for layers in range(1, 13):
        for prelude, end in combinations(range(layers + 1), 2):
            whole = dict(zip(STACKS, (prelude, end - prelude, layers - end), strict=True))
            for keys in (keys for count in range(4) for keys in combinations(whole, count)):
                blocks = choose_blocks(layers, {key: whole[key] for key in keys})
                assert sum(blocks.values()) == layers and all(blocks[key] == whole[key] for key in keys)
    with pytest.raises(UserError, match=r"5 layers do not split by model\.backbone\.coda_blocks=5"):
        choose_blocks(5, {"coda_blocks": 5})


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention"] * 5}, "layer_types=sliding_attention"),
        ({"rope_scaling": {"type": "longrope", "factor": 2}}, "rope_type=longrope"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 0.7}}, "rope_scaling.mscale"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"model_type": "mistral"}, "model_type is mistral"),
        ({"model_type": "llama"}, "no use for: model.layers.0.self_attn.k_proj.bias"),
        ({"num_hidden_layers": 4}, "no use for: model.layers.4"),
        ({"num_hidden_layers": 6}, "lack model.layers.5"),
        ({"num_key_value_heads": 4}, "6 heads do not split into groups for 4"),
        ({"num_key_value_heads": 3}, "has shape"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(edited, changes, named):
    with pytest.raises(UserError, match=named):
        HiveModel.from_pretrained(edited(changes))


def test_rotary_settings_as_transformers_5_writes_them(tmp_path):
    parent = text_parent(tmp_path, rope_scaling=LLAMA3 | FIRST_CONTEXT, rope_theta=500.0)
    written = json.loads((tmp_path / "config.json").read_text())
    written = {key: value for key, value in written.items() if not key.startswith("rope")}
    written["rope_parameters"] = LLAMA3 | FIRST_CONTEXT | {"rope_theta": 500.0}
    (tmp_path / "config.json").write_text(json.dumps(written))
    logits = HiveModel.from_pretrained(tmp_path)(IDS).logits
    torch.testing.assert_close(logits, parent(IDS).logits, rtol=0, atol=1e-4)


def test_a_stored_head_is_never_lost(qwen, edited):
    folder = edited({"tie_word_embeddings": True})
    logits = HiveModel.from_pretrained(folder)(IDS).logits
    torch.testing.assert_close(logits, qwen[1](IDS).logits, rtol=0, atol=1e-4)
    stored = load_file(folder / "model.safetensors")
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    save_file(stored, folder / "model.safetensors")
    assert HiveModel.from_pretrained(folder).head is None


def test_other_weights_in_the_folder_are_left_alone(qwen, edited):
    folder = edited({})
    stored = load_file(folder / "model.safetensors")
    save_file({name: 2 * weight for name, weight in stored.items()}, folder / "model_ema.safetensors")
    torch.testing.assert_close(
        HiveModel.from_pretrained(folder)(IDS).logits, qwen[1](IDS).logits, rtol=0, atol=1e-4
    )


def test_a_model_on_the_hub_is_refused_before_its_weights_come(edited, monkeypatch):
    folder, asked = edited({"model_type": "mistral"}), []
    monkeypatch.setattr(
        files, "snapshot_download", lambda name, **options: asked.extend(options["allow_patterns"]) or folder
    )
    with pytest.raises(UserError, match="model_type is mistral"):
        HiveModel.from_pretrained("some/model")
    assert "*.json" in asked and "*.safetensors" not in asked


def test_early_exit_tells_an_unused_state_from_a_settled_one(qwen, caplog, one_thread):
    model = HiveModel.from_pretrained(qwen[0]).requires_grad_(False)
    [unused] = continuations(model, IDS[:1, :20], depth=30, exit_threshold=0.03)
    assert set(unused.depths) == {30} and caplog.text.count("does not use its state") == 1

    feedback = torch.randn(48, 48, generator=torch.Generator().manual_seed(0))
    model.adapter_state.proj.weight.copy_(feedback / 1e6)
    [unfelt] = continuations(model, IDS[:1, :20], depth=30, exit_threshold=0.03)
    assert set(unfelt.depths) == {30}

    model.adapter_state.proj.weight.copy_(feedback / 20)
    [used], [whole] = (
        continuations(model, IDS[:1, :20], depth=30, exit_threshold=each) for each in (1e-3, None)
    )
    assert 2 < min(used.depths) <= max(used.depths) < 30 and used.tokens == whole.tokens


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 15), st.integers(1, 16))
def test_joined_weights_are_read_by_rows(sizes, first, count):
    whole = torch.arange(2 * sum(sizes)).view(-1, 2)
    rows = slice(first % len(whole), first % len(whole) + count)
    assert concatenated([*map(LazyTensor.of, whole.split(sizes))]).read(rows).equal(whole[rows])


@pytest.mark.long
def test_the_real_smollm2_starts_lossless():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "A loop lets a model think for longer about a hard question, at no cost in weights. " * 8
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids).logits
        model = HiveModel.from_pretrained(name)
        for depth in (1, 2, 5):
            print(depth, float((model(ids, depth).logits - expected).abs().max()))
            torch.testing.assert_close(model(ids, depth).logits, expected, rtol=0, atol=1e-3)
