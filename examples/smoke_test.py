"""Try one GPU before a rerun: the GPU tests, each stage at the paper's size, and the baselines.

It downloads nothing and writes no checkpoint. It leaves one report, which is what to send us.
"""

import json
import math
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections import deque
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from hive_mega.commands.parsing import Parser
from hive_mega.config import flatten
from hive_mega.paths import local_path

ROOT = Path(__file__).resolve().parents[1]
BYTES_TO_TRAIN_ALL = 130e9  # With less, stages 2 and 3 keep the optimizer on the host.
ESTIMATED_GPUS = ("H100", "H200")
LEAST_SHARE_OF_ESTIMATE = 0.6  # Below it, something is wrong with the machine or with us.
KEPT_LINES = 60
PACKAGES = {
    "hive-mega",
    "torch",
    "triton",
    "deepspeed",
    "megatron-core",
    "timm",
    "torchao",
    "transformer-engine",
}
COLUMNS = {
    "tokens/s": "hive_mega.tokens_per_s",
    "TFLOP/s computing": "hive_mega.compute_tflops",
    "estimated": "hive_mega.estimated_compute_tflops",
    "GiB": "hive_mega.memory_gib",
    "GiB estimated": "hive_mega.estimated_memory_gib",
    "first step s": "hive_mega.first_step_seconds",
    "x baseline": "speedup",
    "x FP8 baseline": "speedup_fp8_baseline",
}


@dataclass
class Outcome:
    name: str
    seconds: float
    last_lines: list[str]
    faults: list[str]
    figures: dict[str, Any] = field(default_factory=dict)


def why_no_gpu() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return "CUDA_VISIBLE_DEVICES is empty"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error).splitlines()[0].rstrip(".")
    return None


def attempt(name: str, *command: str) -> Outcome:
    print(f"\n== {name}", flush=True)
    start, lines = time.monotonic(), deque[str](maxlen=KEPT_LINES)
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen([sys.executable, *command], cwd=ROOT, **pipes) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line.rstrip())
    faults = [f"it ended with status {process.returncode}"] if process.returncode else []
    return Outcome(name, time.monotonic() - start, list(lines), faults)


def faults_in(figures: dict[str, Any]) -> list[str]:
    ours, faults = figures["hive_mega"], []
    if not (0 < ours["loss"] < math.inf and 0 < ours["grad_norm"] < math.inf):
        faults.append(f"its loss is {ours['loss']} and its gradient's norm {ours['grad_norm']}")
    if ours["recompilations"]:
        faults.append(f"it compiled {ours['recompilations']} graphs after the first step")
    share = ours["compute_tflops"] / ours["estimated_compute_tflops"]
    if any(name in figures["device"] for name in ESTIMATED_GPUS) and share < LEAST_SHARE_OF_ESTIMATE:
        faults.append(f"it computes at {share:.0%} of the estimated rate")
    return faults


def try_stage(stage: int, precision: str, on_gpu: bool, folder: Path) -> Outcome:
    roomy = on_gpu and torch.cuda.get_device_properties(0).total_memory > BYTES_TO_TRAIN_ALL
    offload, file = stage > 1 and not roomy, folder / f"{stage}.json"
    # The baselines run beside the last stage that needs no offload.
    baselines = ["zero1", *["fp8_zero1"] * (on_gpu and precision != "bf16")] * (stage == (3 if roomy else 1))
    settings = [f"precision={precision}", f"train.offload={offload}"]
    options = [
        "--stage",
        str(stage),
        "--size",
        "paper" if on_gpu else "tiny",
        "--ranks",
        "1",
        "--rounds",
        "1",
    ]
    options += ["--rows", "2", "4", "--json", str(file), "--baselines", *baselines]
    name = f"stage {stage}, {precision}{', offloaded' * offload}"
    outcome = attempt(name, "tools/benchmark.py", "train", *settings, *options)
    if not outcome.faults:
        outcome.figures = json.loads(file.read_bytes())
        outcome.faults = faults_in(outcome.figures)
    return outcome


def describe_machine(on_gpu: bool) -> dict[str, Any]:
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    return {
        "gpu": str(torch.cuda.get_device_properties(0)).partition(", uuid")[0] if on_gpu else None,
        "cuda": torch.version.cuda,
        "system": platform.platform(),
        "python": platform.python_version(),
        "cores": len(os.sched_getaffinity(0)),
        "packages": {name: installed.get(name) for name in sorted(PACKAGES)},
    }


def print_table(outcomes: list[Outcome]) -> None:
    rows = []
    for each in outcomes:
        figures = map(flatten(each.figures).get, COLUMNS.values())
        rows.append([each.name, "FAILED" if each.faults else "ok", round(each.seconds), *figures])
    headers = ["", "result", "seconds", *COLUMNS]
    print(f"\n{tabulate(rows, headers, 'plain', floatfmt=',.2f', numalign='right', missingval='-')}")
    for each in outcomes:
        for fault in each.faults:
            print(f"{each.name}: {fault}")


def main() -> None:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("--precision", choices=("bf16", "fp8", "fp8_te"), default="fp8")
    add("--rehearse", action="store_true", help="take the same steps on the CPU, at a tiny size")
    add("--report", type=local_path, default=Path("hive-smoke-test.json"), metavar="FILE")
    add("--tests", default="tests", metavar="PATH", help="where to look for GPU tests")
    arguments = parser.parse_args()
    on_gpu = not arguments.rehearse
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif reason := why_no_gpu():
        sys.exit(f"error: torch sees no GPU: {reason}. To try the steps on the CPU, add --rehearse")
    try:
        report = arguments.report.open("w", encoding="utf-8")
    except OSError as error:
        sys.exit(f"error: cannot write the report to {arguments.report}: {error.strerror}")

    with report, tempfile.TemporaryDirectory() as folder:
        outcomes = [attempt("GPU tests", "-m", "pytest", "-q", "-m", "gpu", arguments.tests)]
        outcomes += [try_stage(stage, arguments.precision, on_gpu, Path(folder)) for stage in (1, 2, 3)]
        passed = not any(outcome.faults for outcome in outcomes)
        summary = {"passed": passed, "rehearsal": arguments.rehearse, "machine": describe_machine(on_gpu)}
        json.dump(summary | {"checks": list(map(asdict, outcomes))}, report, indent=2)
    print_table(outcomes)
    verdict = "FAILED" if not passed else "passed" if on_gpu else "rehearsed, which says nothing about a GPU"
    print(f"\n{verdict}; the report is {arguments.report}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
