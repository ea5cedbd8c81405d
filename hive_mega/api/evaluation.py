"""Measuring a model at each depth."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from more_itertools import always_iterable

from hive_mega.api.process import borrowed_process
from hive_mega.config.options import ExamOptions
from hive_mega.config.reading import as_text
from hive_mega.errors import UserError, file_errors_explained
from hive_mega.eval.results import Result
from hive_mega.generate.decoding import Decoding
from hive_mega.paths import local_path

PAGE_OPENING = '<!doctype html><meta name="generator" content="hive-mega">'


def run_evaluation(
    model: str | Path,
    *,
    depths: int | Sequence[int] | None = None,
    early_exit: float | None = None,
    json: str | Path | None = None,
    page: str | Path | None = None,
    **options: Any,
) -> list[Result]:
    """Measure as `hive-mega eval` does, with its options: `input` or `tasks`, `limit`, `max_tiles` and so on.

    Returns a result for each task and depth. Under a launcher every rank calls this, and gets them all.
    """
    given = ExamOptions.checked(**options)
    decoding = Decoding.checked(exit_threshold=early_exit, seed=given.seed)
    sweep = list(dict.fromkeys(decoding.changed(depth=each) for each in always_iterable(as_text(depths))))
    with borrowed_process() as launch, ExitStack() as stack, file_errors_explained():
        report = None if json is None else _replaceable(local_path(json), "json", '{"results":')
        html = None if page is None else _replaceable(local_path(page), "page", PAGE_OPENING)
        if html and (given.tasks or html == report):
            raise UserError("--page works only with --input, and needs a file of its own")
        from hive_mega.api.exams import measure, open_exams, write_json, write_page
        from hive_mega.cluster.raising_watchdog import RaisingWatchdog
        from hive_mega.eval.quiz import Quiz
        from hive_mega.eval.ranks import gather_all, join_ranks
        from hive_mega.generate.generator import Generator
        from hive_mega.kernels.crowding import sharing_ends

        stack.enter_context(sharing_ends())
        if launch.ranks > 1:
            join_ranks(stack.enter_context(RaisingWatchdog(launch)).group_store())
        exams, results = open_exams(given, report), []
        if html and not isinstance(exams[0], Quiz):
            raise UserError("--page shows questions, and the input is plain text")
        generator = Generator.with_options(model, given)
        as_trained = decoding.changed(depth=generator.engine.model.config.depth)
        for result in measure(exams, generator, sweep or [as_trained]):
            results.append(result)
            if report and launch.rank == 0:  # After each, so that a task that fails loses no earlier one.
                write_json(report, {"results": results})
        if html and launch.rank == 0 and isinstance(quiz := exams[0], Quiz):
            write_page(html, str(model), quiz, results)
        return gather_all(results if launch.rank == 0 else [])  # lmms-eval gives the others none.


def _replaceable(path: Path, option: str, opening: str) -> Path:
    if (path.exists() and not path.is_file()) or not (
        path.parent.is_dir() and os.access(path.parent, os.W_OK)
    ):
        raise UserError(f"cannot write {path}: it must be a file in a folder that exists and is writable")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not b"".join(file.read(128).split()).startswith(opening.replace(" ", "").encode()):
                raise UserError(f"{path} exists and is not an earlier report; choose another --{option}")
    return path
