"""One task's figures at one depth, whoever measured them, and their line in the table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from hive_mega.eval.paper import BENCHMARKS
from hive_mega.generate.decoding import Decoding

Result = dict[str, Any]

LOSS, PERPLEXITY = "loss", "perplexity"
_LINE = "{:<26} {:<18} {:>6} {:>7} {:>18} {:>7} {:>11} {:>7} {:>10} {:>8}"
HEADING = _LINE.format(
    "task", "metric", "depth", "score", "95% interval", "paper", "exit depth", "paper", "questions", "skipped"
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
        "interval": None,
        "questions": len(depths),
        "skipped": [],
        "mean_exit_depth": fmean(first),
        "mean_exit_depth_all_tokens": fmean(depth for tokens in depths for depth in tokens),
        "exit_depths": dict(sorted(Counter(first).items())),
        "paper_accuracy": points and round(points / 100, 4),
        "paper_exit_depth": paper.exit_depth if paper and is_adaptive else None,
    }


def is_loss(metric: str) -> bool:
    return metric in (LOSS, PERPLEXITY)


def title(task: str) -> str:
    return BENCHMARKS[task].title if task in BENCHMARKS else task


def depth_label(result: Result) -> str:
    return f"{'<=' if result['exit_threshold'] else ''}{result['depth']}"


def score_texts(metric: str, figures: Result) -> tuple[str, str]:
    """A score, and its interval."""
    has_loss = LOSS in figures  # A task's metric may have any name.
    text = ("{:.4f}" if metric == LOSS else "{:.5g}").format if has_loss else _percent
    return text(figures[metric if has_loss else "accuracy"]), " to ".join(
        map(text, figures["interval"] or ())
    )


def table_line(result: Result) -> str:
    return _LINE.format(
        title(result["task"]),
        result["metric"],
        depth_label(result),
        *score_texts(result["metric"], result),
        _percent(result["paper_accuracy"]),
        f"{result['mean_exit_depth']:.1f}",
        result["paper_exit_depth"] or "",
        result["questions"],
        len(result["skipped"]),
    )


def group_lines(result: Result) -> Iterator[str]:
    for name, groups in result.get("by", {}).items():
        for value, figures in groups.items():
            label = f"  {name}={value if value.isprintable() else repr(value)}"
            scores = score_texts(result["metric"], figures)
            yield _LINE.format(label, "", "", *scores, "", "", "", figures["questions"], "").rstrip()


def _percent(value: float | None) -> str:
    return "" if value is None else f"{value:.2%}" if 0 <= value <= 1 else f"{value:.4g}"
