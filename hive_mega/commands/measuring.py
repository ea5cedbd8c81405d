"""What `eval` and `analyze` share: where the questions come from, and the table of results."""

import argparse
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hive_mega.commands.inference import positive
from hive_mega.commands.reading import add_reading_options, inputs_with_images
from hive_mega.errors import UserError
from hive_mega.eval.paper import SUITE, expand_suite
from hive_mega.eval.results import HEADING, Result, table_line
from hive_mega.files import write_atomically
from hive_mega.generate.decoding import Decoding
from hive_mega.paths import local_path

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


def add_question_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("questions")
    add, choose = group.add_argument, group.add_mutually_exclusive_group(required=True).add_argument
    choose(
        "--tasks",
        nargs="+",
        action="extend",
        metavar="TASK",
        help=f"lmms-eval's tasks; '{SUITE}' is the paper's suite",
    )
    add("--limit", type=positive, metavar="N", help="only the first N questions of each")
    add("--batch-size", type=positive, metavar="N", help="most questions at once (default: fit to memory)")
    add = parser.add_argument_group("with --input").add_argument
    add_reading_options(parser, choose, add)
    add("--shuffle-images", action="store_true", help="the blind control: give each question another image")
    add = parser.add_argument_group("with --tasks").add_argument
    add("--judge", action="store_true", help="add MathVista to the suite; it sends answers to OpenAI's API")
    add("--include-path", type=local_path, metavar="DIR", help="a folder of your own tasks")
    add("--log-dir", type=local_path, metavar="DIR", help=f"for lmms-eval's files (default: {LOG_DIR})")


def join_launch() -> bool:
    """Whether this process is the one that writes."""
    from hive_mega.eval.ranks import join_ranks

    return join_ranks()[0] == 0


def open_exams(arguments: argparse.Namespace) -> list["Exam"]:
    _check_idle_options(arguments)
    if not arguments.tasks:
        return _own_exams(arguments)
    from hive_mega.integrations.lmms.tasks import Tasks

    names = expand_suite(arguments.tasks, arguments.judge)
    tasks = Tasks(names, arguments.include_path, arguments.log_dir or LOG_DIR, arguments.limit)
    if SUITE in arguments.tasks and not arguments.judge:
        log.info("MathVista is left out, since it needs an outside judge; --judge adds it")
    return [tasks]


def _own_exams(arguments: argparse.Namespace) -> list["Exam"]:
    from hive_mega.data.preprocess.report import describe_passed_over
    from hive_mega.data.reading.inputs import Source, find_inputs
    from hive_mega.eval.exact_match import ExactMatch
    from hive_mega.eval.perplexity import Perplexity
    from hive_mega.eval.questions import read_test_set

    sources = [Source(*pair) for pair in inputs_with_images(arguments)]
    options = arguments.allow_outside_images, arguments.exclude or (), arguments.columns or ()
    inputs = find_inputs(sources, None, *options, for_testing=True)
    tests = read_test_set(inputs.files, arguments.limit)
    for line in describe_passed_over(inputs.passed_over):
        log.info("passed over %s", line)
    if tests.unused_fields:
        log.info(
            "unused fields: %s", ", ".join(f"{name} {count:,}" for name, count in tests.unused_fields.items())
        )
    name = Path(arguments.input[0]).stem + (
        f" and {len(arguments.input) - 1} more" if arguments.input[1:] else ""
    )
    if arguments.shuffle_images and not tests.questions and tests.passages:
        raise UserError("--shuffle-images needs questions with images, and the input is plain text")
    # The rows that gave nothing count against the larger kind.
    of_questions, of_text = (
        ([], tests.unread) if len(tests.passages) > len(tests.questions) else (tests.unread, [])
    )
    exams: list[Exam] = []
    if tests.questions or not tests.passages:
        title, seed = (f"{name} (blind)", arguments.seed) if arguments.shuffle_images else (name, None)
        exams.append(ExactMatch(title, tests.questions, of_questions, arguments.max_skipped, seed))
    return exams + (
        [Perplexity(name, tests.passages, of_text, arguments.max_skipped)] if tests.passages else []
    )


def _check_idle_options(arguments: argparse.Namespace) -> None:
    given = {name for name, value in vars(arguments).items() if value is not None and value is not False}
    for source, options in ONLY_WITH.items():
        for option in (option for option in options if option in given and source not in given):
            line = f"--{option.replace('_', '-')} works only with --{source}"
            if option in DECIDE_THE_SCORE:
                raise UserError(line)
            log.warning("%s, so it has no effect", line)
    if arguments.judge and arguments.tasks and SUITE not in arguments.tasks:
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
