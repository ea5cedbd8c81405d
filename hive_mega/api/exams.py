"""What `eval` and `analyze` share: where the questions come from, and the table of results."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hive_mega.config.options import LOG_DIR, ExamOptions
from hive_mega.data.preprocess.report import describe_passed_over, list_counts
from hive_mega.data.reading.inputs import find_inputs
from hive_mega.errors import UserError, file_errors_explained
from hive_mega.eval.exact_match import ExactMatch
from hive_mega.eval.paper import SUITE, expand_suite
from hive_mega.eval.perplexity import Perplexity
from hive_mega.eval.questions import read_test_set
from hive_mega.eval.results import HEADING, Result, table_line
from hive_mega.files import write_atomically
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.generator import Generator
from hive_mega.integrations.lmms.tasks import Tasks

log = logging.getLogger(__name__)

Exam = ExactMatch | Perplexity | Tasks

ONLY_WITH = {
    "input": ("images", "allow_outside_images", "shuffle_images", "max_skipped", "columns", "exclude"),
    "tasks": ("judge", "include_path", "log_dir"),
}
DECIDE_THE_SCORE = ("shuffle_images", "max_skipped", "columns", "exclude")


def open_generator(model: str | Path, options: ExamOptions) -> Generator:
    chosen = options.model_dump(include={"precision", "device", "max_tiles", "batch_size"})
    return Generator.from_pretrained(model, compiled=options.compile, **chosen)


def open_exams(options: ExamOptions) -> list[Exam]:
    _check_idle_options(options)
    if not options.tasks:
        return _own_exams(options)
    names = expand_suite(options.tasks, options.judge)
    tasks = Tasks(names, options.include_path, options.log_dir or LOG_DIR, options.limit)
    if SUITE in options.tasks and not options.judge:
        log.info("MathVista is left out, since it needs an outside judge; --judge adds it")
    return [tasks]


def _own_exams(options: ExamOptions) -> list[Exam]:
    sources, inputs = options.sources, find_inputs(options, for_testing=True)
    tests = read_test_set(inputs.files, options.limit)
    for line in describe_passed_over(inputs.passed_over):
        log.info("passed over %s", line)
    if tests.unused_fields:
        log.info("unused fields: %s", list_counts(tests.unused_fields))
    name = Path(sources[0][0]).stem + (f" and {len(sources) - 1} more" if sources[1:] else "")
    if options.shuffle_images and not tests.questions and tests.passages:
        raise UserError("--shuffle-images needs questions with images, and the input is plain text")
    # The rows that gave nothing count against the larger kind.
    of_questions, of_text = (
        ([], tests.unread) if len(tests.passages) > len(tests.questions) else (tests.unread, [])
    )
    exams: list[Exam] = []
    if tests.questions or not tests.passages:
        title, seed = (f"{name} (blind)", options.seed) if options.shuffle_images else (name, None)
        exams.append(ExactMatch(title, tests.questions, of_questions, options.max_skipped, seed))
    if tests.passages:
        exams.append(Perplexity(name, tests.passages, of_text, options.max_skipped))
    return exams


def _check_idle_options(options: ExamOptions) -> None:
    if bool(options.input) == bool(options.tasks):
        raise UserError("evaluation takes either input or tasks")
    given = options.model_dump(exclude_defaults=True)
    for source, names in ONLY_WITH.items():
        for option in (name for name in names if name in given and source not in given):
            line = f"--{option.replace('_', '-')} works only with --{source}"
            if option in DECIDE_THE_SCORE:
                raise UserError(line)
            log.warning("%s, so it has no effect", line)
    if options.judge and options.tasks and SUITE not in options.tasks:
        log.warning("--judge works only with --tasks %s, so it has no effect", SUITE)


def measure(
    exams: Sequence[Exam], generator: Generator, sweep: Sequence[Decoding], heading: str = ""
) -> Iterator[Result]:
    """Prints each result as it comes."""
    for index, result in enumerate(each for exam in exams for each in exam.evaluate(generator, sweep)):
        if index == 0:
            log.info("%s", f"{heading}\n{HEADING}".lstrip())
        log.info("%s", table_line(result))
        yield result


def write_json(path: Path, figures: Any) -> None:
    with file_errors_explained(f"cannot write {path}"):
        write_atomically(path, json.dumps(figures, indent=1) + "\n")
