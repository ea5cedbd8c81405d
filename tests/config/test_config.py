from pathlib import Path

import pytest

from hive_mega.config import RECIPES, STAGES, fields, load_config
from hive_mega.errors import UserError


def test_the_paper_recipe_has_the_papers_stages():
    stages = [load_config("paper", stage) for stage in STAGES]
    assert [(c.train.parts, c.train.lr, c.data.max_tiles, c.data.max_tokens) for c in stages] == [
        ("connectors", 1e-3, 4, 1536),
        ("all", 1e-5, 2, 2048),
        ("all", 1e-6, 2, 2048),
    ]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_ablations_are_settings(recipe):
    config = load_config(recipe, 2, None, ["model.vision.taps=[]", "depth.fixed=1"])
    assert (config.model.vision.taps, config.depth.fixed) == ((), 1)


def test_overrides_beat_the_file_which_beats_the_recipe(tmp_path):
    file = tmp_path / "saved on windows.yaml"
    file.write_bytes("train:\r\n  lr: 3e-4\r\n  steps: 7\r\nrun.seed: 5\r\n".encode("utf-8-sig"))
    config = load_config(
        "tiny", 3, file, ["train.steps=9", "run.dir=010", "compile=True", "valid.depths=[1, 2]"]
    )
    assert (config.train.lr, config.train.steps, config.run.seed) == (3e-4, 9, 5)
    assert (config.run.dir, config.compile, config.valid.depths) == ("010", True, (1, 2))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "unknown setting 'train.stpes'; did you mean 'train.steps'"),
        ("train.steps=0", "train.steps=0: input should be greater than 0"),
        ("train.lr=nan", "train.lr=nan"),
        ("precision=fp16", "'fp32', 'bf16', 'fp8' or 'fp8_te'"),
        ("model.backbone.heads=5", "does not split into 5 heads"),
        ("model.vision.taps=[9]", "past the encoder's 4 blocks"),
        ("data.max_tokens=9999", "past model.backbone.context"),
        ("depth.fixed=1000000", "less than or equal to 4096"),
        ("valid.depths=[1,,8]", "valid.depths has an empty value"),
        ("run.dir=s3://bucket/run", "run.dir: .* is a URL"),
        ("run.dir=$SCRATCH/run", "only a shell expands"),
        ("run.dir=~no-such-user/run", "write ~/no-such-user/run"),
        ("run.wandb=False", "for none, write null"),
        ("train.steps", "not of the form KEY=VALUE"),
    ],
)
def test_a_mistake_gives_one_clear_line(override, message):
    with pytest.raises(UserError, match=message) as refusal:
        load_config("tiny", 3, None, [override])
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("blank", ["", " ", '""'])
def test_no_key_takes_an_empty_value(tmp_path, blank):
    for key, _ in fields():
        (tmp_path / "a.yaml").write_text(f"{key}: {blank}\n")
        for source in ([tmp_path / "a.yaml"], [None, [f"{key}={blank.strip(chr(34))}"]]):
            with pytest.raises(UserError, match=f"^{key} has an empty value"):
                load_config("paper", 3, *source)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lr: 1\nrun.seed: 1\ntrain:\n  steps: 2\n", "train is given twice, at lines 1 and 4"),
        ("train:\n  lr: 1\n  lr: 2\n", "train.lr is given twice"),
        ("train.lr: 1\ntrain: {lr: 2}\n", "train.lr is given twice"),
        ("train: {steps: true}", "train.steps=true"),
        ("[1]", "must hold settings"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config("tiny", 3, tmp_path / "a.yaml")


def test_a_file_means_what_the_command_line_would(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    words = ["run.dir=010", "train.steps=010", "data.valid=1.10", "model.init=~/a", "data.tokenizer=null"]
    (tmp_path / "a.yaml").write_text("\n".join(word.replace("=", ": ") for word in words))
    config = load_config("paper", 3, tmp_path / "a.yaml")
    assert config == load_config("paper", 3, None, words)
    assert (config.train.steps, config.model.init) == (10, f"{tmp_path}/a")


def test_the_settings_page_is_current():
    from tools.settings_page import render

    page = Path(__file__).parents[2] / "docs" / "settings.md"
    assert page.read_text(encoding="utf-8") == render(), "run python tools/settings_page.py"


def test_a_fixed_depth_turns_a_shipped_recipes_ramp_off_and_not_the_users():
    given = ([], ["depth.fixed=8"], ["depth.fixed=8", "depth.ramp=0.5"])
    assert [load_config("tiny", 3, None, each).depth.ramp for each in given] == [0.75, 0, 0.5]
