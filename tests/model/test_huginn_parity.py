"""Against numbers that Huginn's authors' code computed from a small random checkpoint."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from hive_mega import HiveModel
from hive_mega.errors import UserError
from hive_mega.model.weights import WHOLE, LazyTensor

FOLDER = Path(__file__).parents[1] / "reference" / "huginn-tiny"
EXPECTED = load_file(FOLDER / "expected.safetensors")


def logits(model, depth):
    return model(EXPECTED["input_ids"], depth=depth, initial_state=EXPECTED["initial_state"]).logits


@pytest.mark.parametrize("depth", [1, 4, 32])
def test_logits(depth):
    actual = logits(HiveModel.from_pretrained(FOLDER), depth)
    torch.testing.assert_close(actual, EXPECTED[f"logits.depth_{depth}"], rtol=0, atol=1e-4)


def test_loss_and_every_gradient_with_truncated_backpropagation():
    model = HiveModel.from_pretrained(FOLDER)
    loss = F.cross_entropy(logits(model, 11).flatten(0, 1), EXPECTED["targets"].flatten())
    loss.backward()
    theirs = {
        key.removeprefix("grad."): LazyTensor.of(value) for key, value in EXPECTED.items() if "grad." in key
    }
    expected = {name: gradient.read(WHOLE) for name, gradient in model.backbone.read_weights(theirs).items()}
    torch.testing.assert_close(loss, EXPECTED["loss"], rtol=0, atol=1e-4)
    torch.testing.assert_close(
        {name: p.grad for name, p in model.named_parameters()}, expected, rtol=1e-4, atol=1e-5
    )


def test_a_checkpoint_in_several_files_opens_and_an_incomplete_one_is_refused(tmp_path):
    shutil.copy(FOLDER / "config.json", tmp_path)
    tensors = list(load_file(FOLDER / "model.safetensors").items())
    save_file(dict(tensors[:30]), tmp_path / "model-1.safetensors")
    with pytest.raises(UserError, match="download complete"):
        HiveModel.from_pretrained(tmp_path)
    save_file(dict(tensors[30:]), tmp_path / "model-2.safetensors")
    assert logits(HiveModel.from_pretrained(tmp_path), 4).equal(logits(HiveModel.from_pretrained(FOLDER), 4))


def test_another_variant_of_huginn_is_refused(tmp_path):
    settings = json.loads((FOLDER / "config.json").read_text()) | {"injection_type": "add"}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="injection_type=add"):
        HiveModel.from_pretrained(tmp_path)
