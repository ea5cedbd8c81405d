"""What `eval` and `analyze` share: their options, where the questions come from, and the table of results."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from hive_mega.api.options import LocalPath, Many, ReadingOptions, Text
from hive_mega.config import Precision
from hive_mega.errors import UserError
from hive_mega.eval.paper import SUITE, expand_suite
from hive_mega.eval.results import HEADING, Result, table_line
from hive_mega.files import write_atomically
from hive_mega.generate.decoding import Decoding

if TYPE_CHECKING:
    from hive_mega.eval.exact_match import ExactMatch
    from hive_mega.eval.perplexity import Perplexity
    from hive_mega.generate.generator import Generator
    from hive_mega.integrations.lmms.tasks import Tasks

    Exam = ExactMatch | Perplexity | Tasks

log = logging.getLogger(__name__)

LOG_DIR = Path("hive-eval")
ONLY_WITH = {
    "input": ("images", "allow_outside_images", "shuffle_images", "max_skipped", "columns", "exclude"),
    "tasks": ("judge", "include_path", "log_dir"),
}
DECIDE_THE_SCORE = ("shuffle_images", "max_skipped", "columns", "exclude")


class ExamOptions(ReadingOptions):
    tasks: Many[Text] | None = None
    limit: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    shuffle_images: bool = False
    judge: bool = False
    include_path: LocalPath | None = None
    log_dir: LocalPath | None = None
    precision: Precision | None = None
    device: Any = None
    compile: bool = False
    max_tiles: PositiveInt | None = None
    seed: int = 0

    def open_generator(self, model: str | Path) -> "Generator":
        from hive_mega.generate.generator import Generator

        options = self.model_dump(include={"precision", "device", "max_tiles", "batch_size"})
        return Generator.from_pretrained(model, compiled=self.compile, **options)


def open_exams(options: ExamOptions) -> list["Exam"]:
    _check_idle_options(options)
    if not options.tasks:
        return _own_exams(options)
    from hive_mega.integrations.lmms.tasks import Tasks

    names = expand_suite(options.tasks, options.judge)
    tasks = Tasks(names, options.include_path, options.log_dir or LOG_DIR, options.limit)
    if SUITE in options.tasks and not options.judge:
        log.info("MathVista is left out, since it needs an outside judge; --judge adds it")
    return [tasks]


def _own_exams(options: ExamOptions) -> list["Exam"]:
    from hive_mega.data.preprocess.report import describe_passed_over
    from hive_mega.data.reading.inputs import Source, find_inputs
    from hive_mega.eval.exact_match import ExactMatch
    from hive_mega.eval.perplexity import Perplexity
    from hive_mega.eval.questions import read_test_set

    sources = [Source(*pair) for pair in options.sources]
    reading = options.allow_outside_images, options.exclude or (), options.columns or ()
    inputs = find_inputs(sources, None, *reading, for_testing=True)
    tests = read_test_set(inputs.files, options.limit)
    for line in describe_passed_over(inputs.passed_over):
        log.info("passed over %s", line)
    if tests.unused_fields:
        log.info(
            "unused fields: %s", ", ".join(f"{name} {count:,}" for name, count in tests.unused_fields.items())
        )
    name = Path(sources[0].name).stem + (f" and {len(sources) - 1} more" if sources[1:] else "")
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
    return exams + (
        [Perplexity(name, tests.passages, of_text, options.max_skipped)] if tests.passages else []
    )


def _check_idle_options(options: ExamOptions) -> None:
    if bool(options.input) == bool(options.tasks):
        raise UserError("evaluation takes either input or tasks")
    given = {name for name, value in options if value is not None and value is not False}
    for source, names in ONLY_WITH.items():
        for option in (name for name in names if name in given and source not in given):
            line = f"--{option.replace('_', '-')} works only with --{source}"
            if option in DECIDE_THE_SCORE:
                raise UserError(line)
            log.warning("%s, so it has no effect", line)
    if options.judge and options.tasks and SUITE not in options.tasks:
        log.warning("--judge works only with --tasks %s, so it has no effect", SUITE)


def measure(
    exams: Sequence["Exam"], generator: "Generator", sweep: Sequence[Decoding], heading: str = ""
) -> Iterator[Result]:
    """Prints each result as it comes."""
    for index, result in enumerate(each for exam in exams for each in exam.evaluate(generator, sweep)):
        if index == 0:
            log.info("%s", f"{heading}\n{HEADING}".lstrip())
        log.info("%s", table_line(result))
        yield result


def write_json(path: Path, figures: Any) -> None:
    try:
        write_atomically(path, json.dumps(figures, indent=1) + "\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
