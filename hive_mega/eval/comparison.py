"""Two models, or two depths, compared question by question."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

from hive_mega.errors import UserError
from hive_mega.eval.results import Result, depth_label, is_loss
from hive_mega.eval.statistics import chance_of_difference, estimate_mean
from hive_mega.eval.summary import marks_of

log = logging.getLogger(__name__)


def read_report(path: Path) -> list[Result]:
    try:
        results = json.loads(path.read_bytes())["results"]
        is_marked = all("score" in answer for each in results for answer in each["answers"])
    except (ValueError, KeyError, TypeError):
        results, is_marked = [], False
    if not (results and is_marked):
        raise UserError(
            f"{path} has no score for each question; write it with `hive-mega eval --input --json`"
        )
    return results


def pairs_to_compare(
    first: Sequence[Result], second: Sequence[Result] = ()
) -> Iterator[tuple[Result, Result]]:
    """In one report, each depth with its first. In two, equal depths, or else each with each."""
    others = map_reduce(second, lambda each: each["metric"])
    for metric, own in map_reduce(first, lambda each: each["metric"]).items():
        if not second:
            yield from ((own[0], each) for each in own[1:])
        pairs = [(one, other) for one in own for other in others.get(metric, ())]
        yield from [pair for pair in pairs if len({*map(depth_label, pair)}) == 1] or pairs


def compare(first: Result, second: Result) -> dict[str, Any] | None:
    """The second less the first, on the questions that both have."""
    ours, theirs = _by_question(first), _by_question(second)
    if not (shared := [key for key in ours if key in theirs]):
        raise UserError(f"{first['task']} and {second['task']} have no question in common")
    before, after = (marks_of([side[key] for key in shared]) for side in (ours, theirs))
    if any(old.weight != new.weight for old, new in zip(before, after, strict=True)):
        log.warning("the two models spell the answers in other tokens, so their losses do not compare")
        return None
    differences = [old._replace(score=new.score - old.score) for old, new in zip(before, after, strict=True)]
    gains = [-each.score if is_loss(first["metric"]) else each.score for each in differences]
    difference, interval = estimate_mean(differences)
    return {
        "metric": first["metric"],
        "depths": [depth_label(first), depth_label(second)],
        "scores": [estimate_mean(before).mean, estimate_mean(after).mean],
        "difference": difference,
        "interval": interval,
        "p_value": chance_of_difference(differences),
        "better": sum(gain > 0 for gain in gains),
        "worse": sum(gain < 0 for gain in gains),
        "questions": len(shared),
        "unpaired": len(ours) + len(theirs) - 2 * len(shared),
    }


def _by_question(result: Result) -> dict[Any, dict[str, Any]]:
    """Without the file's folder, which the two commands may have spelled differently."""
    seen, answers = Counter[Any](), {}
    for answer in result["answers"]:
        key = Path(answer["place"]).name, answer.get("question"), answer.get("expected")
        seen[key] += 1
        answers[key, seen[key]] = answer
    return answers
