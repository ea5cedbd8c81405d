"""Slips on the command line, whatever the command."""

import argparse
import subprocess
import sys

import pytest

from hive_mega import cli


def options_with_values():
    for name, command in cli.COMMANDS.items():
        command.add_arguments(parser := argparse.ArgumentParser())
        yield from ((name, each.option_strings[-1]) for each in parser._actions if each.option_strings)


def test_no_option_takes_an_empty_value():
    for command, option in options_with_values():
        for words in ([option, ""], [f"{option}="], [option, "a", " "]):
            with pytest.raises(SystemExit, match=f"^error: {option} has an empty value"):
                cli.main([command, *words])
    with pytest.raises(SystemExit, match="an argument has an empty value"):
        cli.main(["export", "", "--output", "folder"])


def test_a_quoted_tilde_is_the_home_folder(world, tmp_path, monkeypatch, capsys):
    home, here = tmp_path / "home", tmp_path / "here"
    for folder in (home, here):
        folder.mkdir()
    (home / "world").symlink_to(world.folder)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(here)
    recipe = ["--recipe", "tiny", "--stage", "3", "--tokenizer", "~/world/data", "--workers", "1"]
    cli.main(["preprocess", *recipe, "--input", "~/world/conv*.json", "--output", "~/data", "run.seed=1"])
    assert "no effect on preprocessing: run.seed" in capsys.readouterr().out
    cli.main(["export", "~/world/init", "--output", "~/export"])
    cli.main(["generate", "~/export", "--prompt", "a", "--image", "~/world/1-0.png", "--max-new-tokens", "1"])
    assert (home / "data" / "report.json").exists() and not any(here.iterdir())

    (here / "~" / "old").mkdir(parents=True)
    with pytest.raises(SystemExit, match="ambiguous"):
        cli.main(["export", "~/export", "--output", "~/old"])


def test_what_is_overridden_or_idle_is_named_and_all_files_count(world, tmp_path, capsys):
    for name, text in {"a": "train.lr: 0.5", "b": "depth.fixed: 4"}.items():
        (tmp_path / name).write_text(text)
    files = ["--config", str(tmp_path / "a"), "--config", str(tmp_path / "b")]
    command = world.command(tmp_path / "run", 3, {"data.valid": "null", "data.max_tiles": 9})
    cli.main([*command, *files, "train.steps=7", "--stage=2", "--dry-run"])
    out, err = capsys.readouterr()
    assert all(line in out for line in ("lr: 0.5", "fixed: 4", "steps: 7"))
    idle = [line.rpartition(": ")[2] for line in out.splitlines() if line.startswith("# no effect")]
    valid = "valid.depths, valid.samples, valid.probes, valid.answers"
    assert idle == ["depth.mean, depth.sigma", valid, "data.max_tiles"]
    assert [line.split()[0] for line in err.splitlines()] == ["--stage", "train.steps"]


def test_help_and_a_bad_value_are_answered_without_torch():
    for words, answer in ((["--help"], "usage:"), (["--input", "a", "--limit", "0"], "error: --limit=0")):
        command = [sys.executable, "-X", "importtime", "-m", "hive_mega", "eval", "model", *words]
        job = subprocess.run(command, capture_output=True, text=True)
        assert answer in job.stdout + job.stderr and " torch\n" not in job.stderr
