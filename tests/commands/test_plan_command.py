import shlex

import pytest
from PIL import Image

from hive_mega import cli
from hive_mega.config import load_config
from hive_mega.planning.hardware import H100
from hive_mega.predict.ranking import rank_layouts


def plan(world, *arguments):
    cli.main(["plan", "--recipe", "tiny", "--stage", "3", *world.overrides(), *map(str, arguments)])


def test_it_ranks_the_layouts_and_prints_the_command_for_the_best(world, tmp_path, capsys):
    plan(world, "--gpus-per-node", 4, "--timeline", tmp_path / "step.png", f"run.dir={tmp_path / 'my run'}")
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split() for line in lines if line.startswith("DP")]
    rates = [float(row[-2].replace(",", "")) for row in rows]
    assert "Predictions" in lines[0] and len(rows) == 6 and rates == sorted(rates, reverse=True)
    assert Image.open(tmp_path / "step.png").width > 1000

    command = shlex.split(lines[-1])
    assert command[:4] == ["deepspeed", "--num_accelerators", "4", "pretrain/run_stage3.py"]
    assert f"parallel.pipeline={rows[0][4].removeprefix('PP')}" in command
    arguments = cli.parse_arguments(["train", "--stage", "3", *command[4:]])
    assert f"run.dir={tmp_path / 'my run'}" in arguments.overrides


def test_the_command_names_the_stage_before_where_one_is_needed(world, capsys):
    plan(world, "--gpus-per-node", 1, "model.init=???")
    assert capsys.readouterr().out.splitlines()[-1].count("model.init=PREVIOUS_RUN") == 1


def test_a_ramp_shortens_the_run_and_needs_the_same_memory(world):
    def predicted(*overrides):
        config = load_config("paper", 3, None, ["train.steps=100", "model.vision.tile_size=28", *overrides])
        return rank_layouts(config, corpus, 1, H100)[0]

    corpus, small = world.corpus, ("train.global_batch=8", "depth.draw=per_sample")
    plain, ramped = predicted(*small), predicted(*small, "depth.ramp=0.75")
    assert 0.5 < ramped.seconds_to_finish / plain.seconds_to_finish < 0.85
    assert ramped.prediction.memory_bytes == pytest.approx(plain.prediction.memory_bytes, rel=0.05)


def test_it_says_when_nothing_fits(world):
    with pytest.raises(SystemExit, match="no layout fits"):
        plan(world, "--gpus-per-node", 1, "--memory-gb", 1)
