"""Recipe files as people save them, and settings as Python values."""

from pathlib import Path

import numpy as np
import pytest

from hive_mega import UserError
from hive_mega.config import RECIPES, STAGES, Request, load_config
from hive_mega.config.recipe import SHIPPED


@pytest.mark.parametrize("name", RECIPES)
def test_a_copy_saved_on_windows_is_the_shipped_recipe(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = (SHIPPED / f"{name}.yaml").read_text().replace("1.0e", "1e").replace("\n", "\r\n")
    (tmp_path / "my own.yml").write_bytes(text.encode("utf-8-sig"))
    for stage in STAGES:
        assert load_config("~/my own.yml", stage) == load_config(name, stage)


@pytest.mark.parametrize("stages", ["", "stages:\n  2:", "stages: {2: {}, 3: {train.lr: 1}}"])
def test_a_stage_needs_no_settings_of_its_own(tmp_path, stages):
    (tmp_path / "a.yaml").write_text(f"train: {{lr: 1e-3}}\n{stages}")
    assert load_config(tmp_path / "a.yaml", 2).train.lr == 1e-3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "is empty"),
        ("stages: {1: {}}", "has no stage 3"),
        ("stages:", "'stages:' takes 1, 2 and 3"),
        ("stages: {4: {}}", "'stages:' takes 1, 2 and 3"),
        ("stages: [{train.lr: 1}]", "'stages:' takes 1, 2 and 3"),
        ("stage: {3: {train.lr: 1}}", "unknown setting 'stage.3.train.lr'"),
        ("stages: {3: {}, 1: {train.stpes: 1}}", "stage 1: unknown setting .* 'train.steps'"),
        ("stages:\n  3: {}\n  3: {}", "stages.3 is given twice, at lines 2 and 3"),
        ("train: {lr: -1}", "train.lr=-1"),
        ("train:\n\tlr: 1", "cannot read"),
    ],
)
def test_a_faulty_recipe_gives_one_line_with_its_name(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message) as refusal:
        load_config(tmp_path / "mine.yaml", 3)
    assert "mine.yaml" in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(("typed", "meant"), [("tinny", "tiny"), ("mine.yml", "mine.yaml")])
def test_a_misspelt_name_gets_the_nearest(tmp_path, monkeypatch, typed, meant):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").touch()
    with pytest.raises(UserError, match=f"did you mean '{meant}'"):
        load_config(typed, 3)


def test_python_values_mean_what_the_command_line_would():
    settings = {
        "run.dir": Path("010"),
        "train": {"steps": np.int64(3), "lr": np.float32(0.1), "betas": (0.8, 0.9), "offload": np.True_},
        "valid": {"depths": np.array([1, 2])},
        "model": {"vision.taps": range(1, 3)},
        "data.tokenizer": None,
        "compile": False,
    }
    words = ["run.dir=010", "train.steps=3", "train.lr=0.1", "train.betas=[0.8,0.9]", "train.offload=true"]
    words += ["valid.depths=[1,2]", "model.vision.taps=[1,2]", "data.tokenizer=null", "compile=false"]
    assert Request.parse("paper", 1, settings=settings).config() == load_config("paper", 1, None, words)


@pytest.mark.parametrize(
    ("stage", "settings", "message"),
    [
        (3, {"train": {"stpes": 3}}, "did you mean 'train.steps'"),
        (3, {"train.steps": True}, "train.steps=True"),
        (3, {"train.steps": 2.5}, "train.steps=2.5"),
        (3, {"train.steps": 1, "train": {"steps": 2}}, "train.steps is given twice"),
        (3, ["train.steps=3"], "must be a dict"),
        (True, {}, "no stage True"),
    ],
)
def test_a_mistake_in_python_is_refused(stage, settings, message):
    with pytest.raises(UserError, match=message):
        Request.parse("tiny", stage, settings=settings)
