"""The preflight passes a sound job and names what is wrong with others; `fetch` prepares for no internet."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from hive_mega import cli
from hive_mega.parallel.executor import Executor
from tests.support.jobs import SETTINGS, own_rank, run_job

HUGINN = Path(__file__).parents[1] / "reference" / "huginn-tiny"


def preflight(world, run, ranks, settings=None, plants=()):
    return run_job(["preflight", *world.command(run, 3, settings)[1:]], ranks, plants)


def test_a_sound_job_passes_and_its_run_is_untouched(world, interrupted):
    before = {path: path.stat().st_mtime_ns for path in interrupted.rglob("*")}
    (interrupted / ".preflight/trial/checkpoints/step-00000001").mkdir(parents=True)  # A killed one's.
    job = preflight(world, interrupted, 2, SETTINGS | {"parallel.pipeline": 2}).succeeded()
    topics = [line.split()[0] for line in job.text.splitlines()]
    assert topics == ["node", "collectives", "memory", "checkpoint", "loss", "English", "preflight"]
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert [path.name for path in (interrupted / ".preflight").iterdir()] == ["lock"]


def miscompute_on_rank_1():
    start = Executor.__init__

    def start_faulty(executor, run_segment, *arguments):
        start(executor, lambda *inputs: [-output for output in run_segment(*inputs)], *arguments)

    if own_rank() == 1:
        Executor.__init__ = start_faulty


def test_a_rank_that_miscomputes_fails(world, tmp_path):
    assert "and one alone" in preflight(world, tmp_path, 2, plants=[miscompute_on_rank_1]).refusal()


def test_a_huginn_that_knows_no_english_fails(world, tmp_path):
    """The reference model's weights are random; its vocabulary is widened to hold the world's tokenizer."""
    settings, weights = (
        json.loads((HUGINN / "config.json").read_text()),
        load_file(HUGINN / "model.safetensors"),
    )
    weights["transformer.wte.weight"] = torch.randn(640, settings["n_embd"]) / 10
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps(settings | {"padded_vocab_size": 640, "block_size": 1024})
    )
    command = world.command(tmp_path / "run", 1, {"model.init": tmp_path})[1:]
    job = run_job(["preflight", *(word for word in command if not word.startswith("model.backbone."))])
    assert "does not know English" in job.refusal() and "alone" not in job.refusal()


def test_fetch_finds_a_hub_model_without_internet(tmp_path, monkeypatch, capsys):
    repository = tmp_path / "models--someone--huginn"
    shutil.copytree(HUGINN, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    command = ["fetch", "--recipe", "tiny", "--stage", "1"]
    cli.main([*command, "model.init=someone/huginn"])
    assert "someone/huginn is ready" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="someone/other is no folder"):
        cli.main([*command, "model.init=someone/other"])
