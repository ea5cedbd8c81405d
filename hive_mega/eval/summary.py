"""From each question's score to a result's, in all and by the rows' fields."""

import math
from collections.abc import Sequence
from typing import Any

from more_itertools import map_reduce

from hive_mega.eval.results import PERPLEXITY, Result, is_loss
from hive_mega.eval.statistics import Mark, estimate_mean, estimate_share


def marks_of(answers: Sequence[Result]) -> list[Mark]:
    return [Mark(each["score"], each["unit"], each.get("tokens", 1)) for each in answers]


def summarised(metric: str, answers: Sequence[Result]) -> Result:
    """The score of all, and for each value of each of their `fields`."""
    by = {}
    for name in answers[0].get("fields", ()):
        pairs = ((value, answer) for answer in answers for value in answer["fields"][name])
        groups = map_reduce(pairs, lambda pair: pair[0], lambda pair: pair[1])
        by[name] = {value: _scored(metric, groups[value]) for value in sorted(groups)}
    return _scored(metric, answers) | {"by": by, "answers": answers}


def _scored(metric: str, answers: Sequence[Result]) -> Result:
    marks, figures = marks_of(answers), dict[str, Any](questions=len(answers))
    if not is_loss(metric):
        share, ends = estimate_share(marks)
        return figures | {
            "accuracy": share,
            "interval": ends and [*ends],
            "correct": sum(each.score == 1 for each in marks),
        }
    loss, ends = estimate_mean(marks)
    interval = ends and [max(0.0, end) for end in ends]
    figures |= {"loss": loss, "interval": interval, "tokens": sum(each.weight for each in marks)}
    if metric == PERPLEXITY:
        perplexity, *interval = (math.exp(min(each, 700)) for each in (loss, *(interval or ())))
        figures |= {PERPLEXITY: perplexity, "interval": interval or None}
    return figures
