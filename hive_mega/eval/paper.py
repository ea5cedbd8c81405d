"""The paper's eleven benchmarks, by their lmms-eval names, and its results on them."""

from typing import NamedTuple

SUITE = "paper"


class Benchmark(NamedTuple):
    title: str
    metric: str
    points_by_depth: dict[int, float]  # Of 100.
    exit_depth: float | None = None  # The mean for the first token, with early exit.
    full_marks: int = 1  # lmms-eval's figure for a perfect score.
    needs_judge: bool = False


BENCHMARKS = {
    "mmstar": Benchmark("MMStar", "average", {32: 49.79}, 17.7),
    "seedbench": Benchmark("SEED img", "seed_image", {32: 70.48}),
    "mmbench_en_dev_static": Benchmark("MMBench dev", "gpt_eval_score", {32: 69.59}, 18.1, full_marks=100),
    "realworldqa": Benchmark("RealWorldQA", "exact_match", {32: 57.91}, 14.5),
    "scienceqa_img": Benchmark("ScienceQA img", "exact_match", {1: 32.82, 32: 91.57, 64: 91.27}, 17.0),
    "chartqa": Benchmark("ChartQA", "relaxed_overall", {32: 67.0}),
    "docvqa_val": Benchmark("DocVQA", "anls", {32: 73.20}),
    "textvqa_val": Benchmark("TextVQA", "exact_match", {32: 57.54}),
    "pope": Benchmark("POPE", "pope_accuracy", {32: 87.61}),
    "gqa": Benchmark("GQA", "exact_match", {32: 57.89}),
    "mathvista_testmini_format": Benchmark(
        "MathVista", "llm_as_judge_eval", {32: 34.7}, full_marks=100, needs_judge=True
    ),
}


def expand_suite(tasks: list[str], with_judge: bool) -> list[str]:
    suite = [task for task, benchmark in BENCHMARKS.items() if with_judge or not benchmark.needs_judge]
    return list(dict.fromkeys(each for task in tasks for each in (suite if task == SUITE else [task])))
