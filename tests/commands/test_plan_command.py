import shlex

import pytest
from PIL import Image

from hive_mega import cli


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


def test_it_says_when_nothing_fits(world):
    with pytest.raises(SystemExit, match="no layout fits"):
        plan(world, "--gpus-per-node", 1, "--memory-gb", 1)
