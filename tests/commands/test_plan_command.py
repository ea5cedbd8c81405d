import json
import shlex

import pytest
from PIL import Image

from hive_mega import cli
from hive_mega.config import load_config
from hive_mega.planning.hardware import H100
from hive_mega.planning.layout import Layout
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
        return rank_layouts(config, corpus, [Layout()], H100)[0]

    corpus, small = world.corpus, ("train.global_batch=8", "depth.draw=per_sample")
    plain, ramped = predicted(*small), predicted(*small, "depth.ramp=0.75")
    assert 0.5 < ramped.seconds_to_finish / plain.seconds_to_finish < 0.85
    assert ramped.prediction.memory_bytes == pytest.approx(plain.prediction.memory_bytes, rel=0.05)


def test_it_says_when_nothing_fits(world):
    with pytest.raises(SystemExit, match="no layout fits"):
        plan(world, "--gpus-per-node", 1, "--memory-gb", 1)


def budget(capsys, *arguments):
    cli.main(["plan", "--recipe", "paper", "--json", *map(str, arguments)])
    return {(row["stage"], row["precision"]): row for row in json.loads(capsys.readouterr().out)["budget"]}


def test_the_papers_budget_needs_no_data_and_finds_how_one_gpu_can_hold_it(capsys):
    rows = budget(capsys, "--gpus-per-node", 1, "train.global_batch=16")
    assert [rows[stage, "fp8"]["samples"] for stage in (1, 2, 3)] == [558_000, 2_500_000, 3_400_000]
    for precision in ("bf16", "fp8"):
        first, second, third, total = (rows[stage, precision] for stage in (1, 2, 3, "all"))
        assert total["days"] == pytest.approx(first["days"] + second["days"] + third["days"])
        assert total["gpu_hours"] == pytest.approx(24 * total["days"]) and total["fits"]
        assert third["settings"]["train.offload"] and "train.offload" not in first["settings"]
        # Weights and two moments of 4,061M parameters, in fp32: two are kept while a third is written.
        assert third["checkpoints_gb"] == pytest.approx(3 * 12 * 4.061, rel=0.01)
        assert third["tokens_per_s"] * third["days"] * 86400 == pytest.approx(3.4e6 * 1000, rel=0.03)
    # 143 GFLOP a token, at what an H100 sustains in bf16.
    assert 500 < rows[1, "bf16"]["tokens_per_s"] * 0.143 < 700


def test_a_smoke_tests_rates_replace_the_estimates_where_it_has_them(capsys, tmp_path):
    ours = {"compute_tflops": 400, "estimated_compute_tflops": 800}
    figures = {"device": "NVIDIA H100", "precision": "bf16", "hive_mega": ours}
    checks = [{"name": "GPU tests", "figures": {}}, {"name": "stage 1, bf16", "figures": figures}]
    (report := tmp_path / "report.json").write_text(json.dumps({"rehearsal": False, "checks": checks}))
    common = "--gpus-per-node", 1, "train.global_batch=16", "--stage"
    [estimated], [measured] = (
        budget(capsys, *common, 1, *more).values() for more in ((), ("--report", report))
    )
    assert (estimated["rate"], measured["rate"]) == ("estimated", "measured")
    assert measured["days"] / estimated["days"] == pytest.approx(2, rel=0.02)
    with pytest.raises(SystemExit, match="has only stage 1 in bf16"):
        budget(capsys, *common, 3, "--report", report)
    report.write_text(json.dumps({"rehearsal": True, "checks": checks}))
    with pytest.raises(SystemExit, match="rehearsal"):
        budget(capsys, *common, 1, "--report", report)


def test_data_counts_where_it_is_given(world, capsys):
    small = "--gpus-per-node", 1, "precision=bf16", "train.global_batch=4"
    rows = budget(capsys, *small, "--data", f"2={world.data}")
    assert [rows[stage, "bf16"]["lengths"] for stage in (1, 2, 3)] == ["stated", "data", "stated"]
    stored = sum(file.stat().st_size for file in world.data.glob("*.mds"))
    assert (rows[2, "bf16"]["samples"], rows[2, "bf16"]["data_gb"]) == (len(world.corpus), stored / 1e9)
    for words, complaint in (
        ([f"data.train={world.data}"], "add its --stage"),
        (["--data", world.data], "must be STAGE=DATA"),
        (["plan.tokens=100"], "do not go together"),
        (["plan.samples=null"], "does not state its data"),
    ):
        with pytest.raises(SystemExit, match=complaint):
            budget(capsys, *small, *words)
