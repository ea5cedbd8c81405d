"""One task's figures at one depth, whoever measured them, and their line in the table."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from hive_mega.eval.paper import BENCHMARKS
from hive_mega.generate.decoding import Decoding

Result = dict[str, Any]

_LINE = "{:<26} {:<18} {:>6} {:>7} {:>7} {:>11} {:>7} {:>10} {:>8}"
HEADING = _LINE.format(
    "task", "metric", "depth", "score", "paper", "exit depth", "paper", "questions", "skipped"
)


def make_result(
    task: str, metric: str, score: float | None, decoding: Decoding, depths: Sequence[Sequence[int]]
) -> Result:
    """`depths` has the iterations behind each token of each answer. The exit depth is the first token's."""
    first, paper = [tokens[0] for tokens in depths], BENCHMARKS.get(task)
    assert decoding.depth, "a sweep names its depths"
    is_adaptive = decoding.exit_threshold is not None
    points = paper.points_by_depth.get(decoding.depth) if paper and not is_adaptive else None
    return {
        "task": task,
        "metric": metric,
        "depth": decoding.depth,
        "exit_threshold": decoding.exit_threshold,
        "accuracy": score,
        "questions": len(depths),
        "skipped": [],
        "mean_exit_depth": fmean(first),
        "mean_exit_depth_all_tokens": fmean(depth for tokens in depths for depth in tokens),
        "exit_depths": dict(sorted(Counter(first).items())),
        "paper_accuracy": points and round(points / 100, 4),
        "paper_exit_depth": paper.exit_depth if paper and is_adaptive else None,
    }


def title(task: str) -> str:
    return BENCHMARKS[task].title if task in BENCHMARKS else task


def table_line(result: Result) -> str:
    def score(value: float | None) -> str:
        return "" if value is None else f"{value:.2%}" if 0 <= value <= 1 else f"{value:.4g}"

    return _LINE.format(
        title(result["task"]),
        result["metric"],
        f"{'<=' if result['exit_threshold'] else ''}{result['depth']}",
        f"{result['perplexity']:.5g}" if "perplexity" in result else score(result["accuracy"]),
        score(result["paper_accuracy"]),
        f"{result['mean_exit_depth']:.1f}",
        result["paper_exit_depth"] or "",
        result["questions"],
        len(result["skipped"]),
    )
