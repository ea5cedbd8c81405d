"""What `eval`, `analyze` and `generate` share: where the questions come from, and the table of results."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hive_mega.config.options import LOG_DIR, ExamOptions, ReadingOptions
from hive_mega.data.encoding.records import SYSTEM, Message
from hive_mega.data.preprocess.report import describe_passed_over, list_counts
from hive_mega.data.reading.input_file import Inputs
from hive_mega.data.reading.inputs import find_inputs
from hive_mega.errors import UserError, file_errors_explained
from hive_mega.eval.page import render_page
from hive_mega.eval.paper import SUITE, expand_suite
from hive_mega.eval.perplexity import Perplexity
from hive_mega.eval.questions import Question, Skipped, check_skips, read_prompts, read_test_set
from hive_mega.eval.quiz import Quiz
from hive_mega.eval.results import HEADING, LOSS, Result, group_lines, table_line
from hive_mega.files import write_atomically
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.generator import Generator
from hive_mega.integrations.lmms.tasks import Tasks

log = logging.getLogger(__name__)

Exam = Quiz | Perplexity | Tasks

DECIDE_THE_SCORE = ("shuffle_images", "max_skipped", "columns", "exclude", "metrics", "by")
ONLY_WITH = {
    "input": ("images", "allow_outside_images", *DECIDE_THE_SCORE),
    "tasks": ("judge", "include_path", "log_dir"),
}


def open_exams(options: ExamOptions, output: Path | None = None) -> list[Exam]:
    _check_idle_options(options)
    if not options.tasks:
        return _own_exams(options, output)
    names = expand_suite(options.tasks, options.judge)
    tasks = Tasks(names, options.include_path, options.log_dir or LOG_DIR, options.limit)
    if SUITE in options.tasks and not options.judge:
        log.info("MathVista is left out, since it needs an outside judge; --judge adds it")
    return [tasks]


def _own_exams(options: ExamOptions, output: Path | None) -> list[Exam]:
    sources, inputs = options.sources, _inputs_beside(output, options)
    tests = read_test_set(inputs.files, options.limit, options.by)
    _report_reading(inputs, tests.unused_fields)
    name = Path(sources[0][0]).stem + (f" and {len(sources) - 1} more" if sources[1:] else "")
    if options.shuffle_images and not tests.questions and tests.passages:
        raise UserError("--shuffle-images needs questions with images, and the input is plain text")
    if {*options.metrics} - {LOSS} and not tests.questions and tests.passages:
        raise UserError("--metrics are for questions, and the input is plain text, which gets its perplexity")
    # The rows that gave nothing count against the larger kind.
    of_questions, of_text = (
        ([], tests.unread) if len(tests.passages) > len(tests.questions) else (tests.unread, [])
    )
    exams: list[Exam] = []
    if tests.questions or not tests.passages:
        title, seed = (f"{name} (blind)", options.seed) if options.shuffle_images else (name, None)
        metrics = [*dict.fromkeys(options.metrics or ["exact_match"])]
        exams.append(Quiz(title, tests.questions, of_questions, options.max_skipped, seed, metrics))
    if tests.passages:
        exams.append(Perplexity(name, tests.passages, of_text, options.max_skipped))
    return exams


def open_prompts(options: ReadingOptions, system: str | None, output: Path) -> list[Question | Skipped]:
    """`system` is for the rows that bring none."""
    inputs = _inputs_beside(output, options)
    prompts, unused = read_prompts(inputs.files)
    _report_reading(inputs, unused)
    skipped = [each for each in prompts if isinstance(each, Skipped)]
    check_skips(options.max_skipped, len(prompts) - len(skipped), skipped)
    for prompt in prompts:
        if system and isinstance(prompt, Question) and SYSTEM not in dict(prompt.messages):
            prompt.messages.insert(0, Message(SYSTEM, system))
    return prompts


def _inputs_beside(output: Path | None, options: ReadingOptions) -> Inputs:
    """An earlier call may have written it into an input's folder."""
    inputs, written = find_inputs(options, for_testing=True), output and output.resolve()
    own = (place for place, file in enumerate(inputs.files) if file.path.resolve() == written)
    inputs.pass_over(dict.fromkeys(own, "the output"))
    if not inputs.files:
        raise UserError(f"{output} is the input too; choose another --output")
    return inputs


def _report_reading(inputs: Inputs, unused_fields: Counter[str]) -> None:
    for line in describe_passed_over(inputs.passed_over):
        log.info("passed over %s", line)
    if unused_fields:
        log.info("unused fields: %s", list_counts(unused_fields))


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
        log.info("%s", "\n".join([table_line(result), *group_lines(result)]))
        yield result


def write_json(path: Path, figures: Any) -> None:
    with file_errors_explained(f"cannot write {path}"):
        write_atomically(path, json.dumps(figures, indent=1) + "\n")


def write_page(path: Path, model: str, quiz: Quiz, results: Sequence[Result]) -> None:
    with file_errors_explained(f"cannot write {path}"):
        write_atomically(
            path, render_page(model, quiz.shown, [each for each in results if each["metric"] in quiz.metrics])
        )
