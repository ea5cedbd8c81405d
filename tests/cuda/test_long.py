"""All of the CUDA code, on the null GPU. `make test-long` runs it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import psutil
import pytest

from benchmarks.timing import compiled_graphs
from benchmarks.workload import drawn_workload
from examples.smoke_test import faults_in
from null_gpu import journal
from null_gpu.environment import one_rank_of
from null_gpu.journal import Call
from tests.cuda.checks import check_at_paper_size, check_layout
from tests.cuda.watching import assert_collectives_match, count, watch_command
from tests.support.world import as_overrides, read_metrics

pytestmark = pytest.mark.long
ROOT = Path(__file__).parents[2]
COMPILED_BF16 = {"precision": "bf16", "compile": True}


def python(environment, *arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment | variables, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "eager"])
@pytest.mark.parametrize("precision", ["bf16", "fp8", "fp8_te"])
@pytest.mark.parametrize("stage", [1, 3])
def test_the_papers_model_on_64_gpus(on_null_gpu, paper, stage, precision, compiled):
    check_at_paper_size(
        on_null_gpu, paper[stage].changed(f"precision={precision}", f"compile={compiled}"), 64
    )


@pytest.mark.parametrize(
    ("gpus", "settings"),
    [
        (8, "precision=fp8"),
        (4, "precision=bf16"),
        (8, "precision=fp8 train.recompute=selective"),
        (8, "precision=bf16 train.recompute=full"),
        (64, "precision=fp8 train.offload=true"),
        (64, "precision=bf16 parallel.tensor=2"),
        (64, "precision=fp8 parallel.pipeline=4"),
        (8, "precision=fp8 parallel.pipeline=4"),
        (64, "precision=fp32 train.recompute=full"),
    ],
)
def test_the_papers_model_fits_as_planned(on_null_gpu, paper, gpus, settings):
    check_at_paper_size(on_null_gpu, paper[3].changed(*settings.split()), gpus)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_with_lora_the_papers_model_fits_one_gpu_without_offload(on_null_gpu, paper, precision):
    workload = paper[3].changed(f"precision={precision}", "train.lora_rank=64")
    assert workload.config().train.parts == "all" and not workload.config().train.offload
    check_at_paper_size(on_null_gpu, workload, gpus=1, batch=16)


@pytest.mark.parametrize(
    ("ranks", "stage", "settings"),
    [
        (1, 3, {"precision": "fp32", "train.offload": True}),
        (3, 1, {"precision": "fp32"}),
        (3, 3, COMPILED_BF16 | {"train.offload": True}),
        (2, 3, {"precision": "fp8", "compile": True, "parallel.tensor": 2}),
        (4, 1, {"precision": "bf16", "parallel.pipeline": 4}),
        (3, 3, {"precision": "fp8", "parallel.pipeline": 3, "parallel.placement": "literal"}),
        (8, 3, {"precision": "fp8", "parallel.tensor": 2, "parallel.pipeline": 2}),
        (2, 3, COMPILED_BF16 | {"parallel.pipeline": 2}),
        (4, 3, {"precision": "fp8_te", "parallel.pipeline": 2}),
        (2, 3, {"precision": "fp8_te", "parallel.tensor": 2, "train.lora_rank": 3}),
    ],
    ids=str,
)
def test_real_ranks_agree_on_their_collectives(on_null_gpu, world, tmp_path, ranks, stage, settings):
    check_layout(on_null_gpu, world, tmp_path, ranks, settings, stage)


@pytest.mark.parametrize(
    "settings", ["precision=fp8 parallel.tensor=2", "precision=bf16 train.recompute=selective"]
)
def test_a_looped_8b_llama_fits_as_planned(on_null_gpu, tmp_path, settings):
    check_at_paper_size(on_null_gpu, drawn_workload("llama8b", 3, tmp_path, 512, *settings.split()), 64)


@pytest.mark.parametrize(
    ("ranks", "stage", "settings"),
    [
        (2, 3, {"precision": "fp8", "compile": True, "parallel.tensor": 2}),
        (4, 3, {"precision": "bf16", "parallel.tensor": 2, "parallel.pipeline": 2}),
        (4, 1, {"precision": "fp8_te", "parallel.pipeline": 2}),
    ],
    ids=str,
)
def test_a_llamas_ranks_agree_on_their_collectives(on_null_gpu, llama, tmp_path, ranks, stage, settings):
    check_layout(on_null_gpu, llama, tmp_path, ranks, settings, stage)


def test_a_vlms_encoder_compiles_whole_and_fits_as_planned(on_null_gpu, tmp_path):
    """Without a class token, as SmolVLM's, and with the norms of InternVL's larger one."""
    encoder = "encoder=vit_base_patch16_siglip_512 mlp_width=2560 activation=gelu_tanh norm=rms"
    settings = [f"model.vision.{each}" for each in f"{encoder} qk_norm=true final_norm=true".split()]
    check_at_paper_size(on_null_gpu, drawn_workload("paper", 3, tmp_path, 512, *settings), 64)


def knowing_the_gate(function, *arguments):
    import_module("examples.gated_state")
    return function(*arguments)


def test_a_users_rule_compiles_whole_fits_as_planned_and_runs_on_a_ring(on_null_gpu, paper, world, tmp_path):
    gated, settings = partial(on_null_gpu, knowing_the_gate), {"model.rule": "Gate", "precision": "fp8"}
    check_at_paper_size(gated, paper[3].changed(*as_overrides(settings)), 64)
    check_layout(gated, world, tmp_path, 4, settings | {"parallel.tensor": 2, "parallel.pipeline": 2})


def on_second_node(arguments):
    """Two nodes of two ranks each, whose GPUs are all visible."""
    os.environ.update(LOCAL_RANK=str(int(os.environ["RANK"]) % 2), LOCAL_WORLD_SIZE="2")
    return watch_command(arguments)


def test_a_rank_opens_communicators_only_on_its_own_gpu(on_null_gpu, world, tmp_path):
    command = world.command(tmp_path, settings={"parallel.pipeline": 2})
    journals = on_null_gpu(on_second_node, command, ranks=4)
    opened = [
        {each.device for each in entries if each.call == Call.OPEN_COMMUNICATOR} for entries in journals
    ]
    assert opened == [{0}, {1}, {0}, {1}]


def test_a_run_saves_validates_and_resumes_on_another_layout(on_null_gpu, world, tmp_path):
    common = {"precision": "fp8", "model.vision.cues": "persistent", "valid.probes": 2, "valid.answers": 1}
    for ranks, settings in ((2, {"train.steps": 2}), (4, {"parallel.tensor": 2, "parallel.pipeline": 2})):
        command = world.command(tmp_path, settings=settings | common)
        assert_collectives_match(on_null_gpu(watch_command, command, ranks=ranks))
    assert [line["step"] for line in read_metrics(tmp_path)] == [1, 2, 3, 4]
    assert {"valid_loss", "loop", "valid_answers"} <= read_metrics(tmp_path)[-1].keys()


def has_apex():
    try:
        from apex.optimizers import FusedAdam  # noqa: F401
    except ImportError:
        return False
    return True


def test_apexs_optimizer_steps_and_resumes(on_null_gpu, world, tmp_path):
    if on_null_gpu(has_apex) != [True]:
        pytest.skip("needs NVIDIA's apex, installed or on PYTHONPATH")
    settings = {"train.optimizer": "apex", "precision": "bf16"}
    check_layout(on_null_gpu, world, tmp_path / "watched", 2, settings)
    for steps in (2, 4):
        on_null_gpu(
            watch_command, world.command(tmp_path / "run", 3, settings | {"train.steps": steps}), ranks=2
        )
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [1, 2, 3, 4]


def generate_twice(folder, precision, compiled):
    """The products that a second, longer batch runs, and the graphs that it compiles."""
    from PIL import Image

    from hive_mega import Decoding, Generator

    generator = Generator.from_pretrained(folder, precision=precision, compiled=compiled)

    def answer(words, depth, **sampling):
        images = [[Image.new("RGB", (32, 32))], *[[]] * (len(words) - 1)]
        prompts = [generator.encode("red " * count, each) for count, each in zip(words, images, strict=True)]
        list(generator.answer_all(prompts, Decoding(depth=depth, max_new_tokens=depth, **sampling)))

    answer([3, 1], depth=4)
    first, graphs = journal.position(), compiled_graphs()
    answer([9, 30, 5], depth=6, temperature=0.7, top_k=20, top_p=0.9)
    return count(journal.entries_since(first), {Call.PRODUCT}), compiled_graphs() - graphs


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("precision", ["bf16", "fp8", "fp8_te"])
def test_generation(on_null_gpu, world, precision, compiled):
    [(products, new_graphs)] = on_null_gpu(generate_twice, world.init, precision, compiled)
    assert products > 6 * 4 * 4 and new_graphs == 0


@pytest.mark.parametrize(("precision", "compiled"), [("bf16", True), ("fp8", False)])
def test_generation_with_grouped_heads(on_null_gpu, llama, precision, compiled):
    [(products, new_graphs)] = on_null_gpu(generate_twice, llama.init, precision, compiled)
    assert products > 6 * 2 * 4 and new_graphs == 0


def graphs_with_early_exit(folder):
    from hive_mega import Generator

    Generator.from_pretrained(folder).ask("red", depth=8, max_new_tokens=6, exit_threshold=0.03, wavefront=1)
    return count(journal.entries_since(0), {Call.GRAPH})


def test_early_exit_waits_only_between_graphs(on_null_gpu, world):
    assert on_null_gpu(graphs_with_early_exit, world.init) == [5 * (1 + 8 + 1) - 3], "each is first called"


@pytest.mark.parametrize("layout", ["parallel.pipeline=1", "parallel.pipeline=2"])
def test_a_launched_job_prints_no_warning(null_environment, world, tmp_path, layout):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    result = python(null_environment, *launcher, "-m", "hive_mega", *world.command(tmp_path), layout)
    assert (result.returncode, result.stderr) == (0, "") and "on cuda" in result.stdout


@pytest.mark.parametrize("command", ["preflight", "train"])
def test_a_node_without_a_compiler_is_refused(null_environment, world, tmp_path, command):
    arguments = [command, *world.command(tmp_path / "run", settings=COMPILED_BF16)[1:]]
    caches = dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(tmp_path / "cache"))
    result = python(null_environment, "-m", "hive_mega", *arguments, CC="/bin/false", **caches)
    assert result.returncode == 1
    assert re.fullmatch(r"error: compile=true cannot compile on .*Python\.h.*\n", result.stderr)


def test_the_preflight_meets_the_memory_that_a_later_step_would_lack(null_environment, paper):
    settings = paper[3].changed("train.global_batch=256", "train.micro_batch_tokens=7000").overrides
    command = ["-m", "hive_mega", "preflight", "--recipe", "paper", "--stage", 3, *settings]
    result = python(null_environment | one_rank_of(64), *command)
    assert result.returncode == 1 and "ran out of memory; try train.micro_batch_tokens=3500" in result.stderr


def test_slurms_warning_signal_spares_the_compilers_workers(null_environment, world, tmp_path):
    caches = dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(tmp_path / "cache"))
    variables = null_environment | caches | {"TORCHINDUCTOR_COMPILE_THREADS": "2"}
    command = [sys.executable, "-m", "hive_mega", *world.command(tmp_path / "run", settings=COMPILED_BF16)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(command, env=variables, start_new_session=True, **pipes) as job:
        while job.poll() is None and len(job.children(recursive=True)) < 3:  # The compiler is at work.
            time.sleep(0.1)
        os.killpg(job.pid, signal.SIGUSR1)
        output, _ = job.communicate()
    assert job.returncode == 0 and "stopped after step 0" in output, output
    assert "Traceback" not in output and "Warning" not in output, output


def benchmark(tmp_path, *arguments, environment=os.environ):
    result = python(environment, "tools/benchmark.py", *arguments, "--json", tmp_path / "figures.json")
    assert result.returncode == 0, result.stderr
    return json.loads((tmp_path / "figures.json").read_bytes())


def test_the_rule_gives_the_published_gains_of_fp8(null_environment, tmp_path):
    figures = benchmark(tmp_path, "calibrate")
    assert figures["tensorwise"]["over_bf16"] == pytest.approx(7689.5 / 6150, abs=0.08)
    assert figures["rowwise"]["over_bf16"] == pytest.approx(6768 / 6150, abs=0.08)
    assert figures["without_recomputation"]["tflops_of_products_and_attention"] > 744


@pytest.mark.parametrize(("precision", "baselines"), [("fp8", ["fp8_zero2", "zero3"]), ("bf16", ["zero1"])])
def test_the_estimate_prices_the_baselines_and_the_planner_follows_it(
    null_environment, tmp_path, precision, baselines
):
    figures = benchmark(
        tmp_path, "estimate", f"precision={precision}", "--steps", 2, "--baselines", *baselines
    )
    assert sum(figures["seconds"].values()) == pytest.approx(figures["step_seconds"])
    assert figures["planned_step_seconds"] == pytest.approx(figures["step_seconds"], rel=0.05)
    assert [each["graph_breaks"] for each in figures["baselines"].values()] == [0] * len(baselines)
    assert 0 < figures["ceiling_share"] < 1 and figures["speedup"] > 0


def test_the_training_benchmark_takes_its_gpu_path(null_environment, tmp_path):
    options = [
        "--size",
        "sixth",
        "--rounds",
        1,
        "--steps",
        1,
        "--rows",
        2,
        "--baselines",
        "zero1",
        "fp8_zero1",
    ]
    figures = benchmark(
        tmp_path, "train", "precision=fp8", "compile=false", *options, environment=null_environment
    )
    assert "H100" in figures["device"] and figures["speedup"] > 0 < figures["speedup_fp8_baseline"]
    assert faults_in(figures)[0].startswith("its loss is 0.0"), (
        "a GPU that computes nothing fails the smoke test"
    )
