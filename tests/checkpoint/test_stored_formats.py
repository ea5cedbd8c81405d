"""What a release stored opens in every later one. Each archive was written by the release that it names.

It holds a data set, a run stopped after the first of two steps, an export, and what they gave then.
That of 0.4.0 is of the `small` recipe, which started from fresh weights then.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch

from hive_mega import HiveModel, cli
from hive_mega.config import DataConfig, Request, load_config
from hive_mega.data.corpus import Corpus
from hive_mega.errors import UserError
from hive_mega.job.preparation import prepare_job
from tests.support.ranks import run_ranks
from tests.support.world import read_metrics


@pytest.fixture(
    params=sorted((Path(__file__).parents[1] / "reference").glob("release-*.tar.gz")), ids=lambda p: p.name
)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path, {"recipe": "tiny"} | json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.parametrize("model", ["run", "export"])
def test_data_and_models_give_what_they_gave(stored, model):
    folder, expected = stored
    sample = Corpus(str(folder / "data"), DataConfig())[expected["sample"]]
    assert sample.input_ids.tolist() == expected["input_ids"]
    ids, tiles = torch.from_numpy(sample.input_ids).long()[None], torch.from_numpy(sample.tiles)
    output = HiveModel.from_pretrained(folder / model)(ids, 3, torch.zeros(*ids.shape, 16), tiles)
    assert output.logits[0, -1, :8].tolist() == pytest.approx(expected["logits"], abs=1e-3)


def test_the_run_resumes(stored):
    folder, expected = stored
    settings = [f"data.train={folder / 'data'}", f"run.dir={folder / 'run'}"]
    if expected["recipe"] == "tiny":
        settings += ["--config", str(folder / "run" / "config.yaml")]
    run_ranks(1, cli.main, ["train", "--recipe", expected["recipe"], "--stage", "3", *settings])
    assert [line["loss"] for line in read_metrics(folder / "run")] == pytest.approx(
        expected["losses"], rel=1e-3
    )


def test_the_run_keeps_its_settings_and_its_stage(stored):
    folder, recipe = stored[0], stored[1]["recipe"]
    paths = [f"data.train={folder / 'data'}", f"run.dir={folder / 'run'}"]
    saved = load_config("tiny", 3, folder / "run" / "config.yaml", ["depth.ramp=0"])  # Version 1 had none.
    config = prepare_job(Request.parse(recipe, 3, overrides=paths), ranks=1).config
    assert (config.train, config.depth, config.checkpoint.minutes) == (saved.train, saved.depth, None)
    with pytest.raises(UserError, match=r"seems to hold stage|--stage is 3, not 1"):
        prepare_job(Request.parse(recipe, 1, overrides=paths), ranks=1)
