"""What `eval` and `analyze` share: where the questions come from, and the table of results."""

import argparse
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hive_mega.commands.inference import positive
from hive_mega.errors import UserError
from hive_mega.files import write_atomically
from hive_mega.infer.decoding import Decoding
from hive_mega.infer.paper import SUITE, expand_suite
from hive_mega.infer.results import HEADING, Result, table_line

if TYPE_CHECKING:
    from hive_mega.infer.exact_match import ExactMatch
    from hive_mega.infer.generator import Generator
    from hive_mega.infer.lmms.tasks import Tasks

    Exam = ExactMatch | Tasks

log = logging.getLogger(__name__)


def add_question_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("questions")
    add, choose = group.add_argument, group.add_mutually_exclusive_group(required=True).add_argument
    choose("--input", nargs="+", action="extend", metavar="FILE", help="anything that preprocessing reads")
    choose("--tasks", nargs="+", metavar="TASK", help=f"lmms-eval's tasks; '{SUITE}' is the paper's suite")
    add("--limit", type=positive, metavar="N", help="only the first N questions of each")
    add("--batch-size", type=positive, metavar="N", help="most questions at once (default: fit to memory)")
    add = parser.add_argument_group("with --input").add_argument
    add("--images", type=Path, metavar="DIR", help="where image paths start (default: beside each input)")
    add("--allow-outside-images", action="store_true", help="follow paths and links out of that folder")
    add("--shuffle-images", action="store_true", help="the blind control: give each question another image")
    add = parser.add_argument_group("with --tasks").add_argument
    add("--judge", action="store_true", help="add MathVista to the suite; it sends answers to OpenAI's API")
    add("--include-path", type=Path, metavar="DIR", help="a folder of your own tasks")
    add(
        "--log-dir",
        type=Path,
        default=Path("hive-eval"),
        metavar="DIR",
        help="for lmms-eval's log and files (default: %(default)s)",
    )


def join_launch() -> bool:
    """Whether this process is the one that writes."""
    from hive_mega.infer.ranks import join_ranks

    return join_ranks()[0] == 0


def open_exam(arguments: argparse.Namespace) -> "Exam":
    from hive_mega.infer.exact_match import ExactMatch
    from hive_mega.infer.lmms.tasks import Tasks
    from hive_mega.infer.questions import read_questions, shuffle_images

    if arguments.tasks:
        if arguments.shuffle_images:
            raise UserError("--shuffle-images works with --input, not with --tasks")
        names = expand_suite(arguments.tasks, arguments.judge)
        tasks = Tasks(names, arguments.include_path, arguments.log_dir, arguments.limit)
        if SUITE in arguments.tasks and not arguments.judge:
            log.info("MathVista is left out, since it needs an outside judge; --judge adds it")
        return tasks
    questions, unread = read_questions(
        arguments.input, arguments.images, arguments.allow_outside_images, arguments.limit
    )
    if arguments.shuffle_images and questions:
        questions = shuffle_images(questions, arguments.seed)
    name = Path(arguments.input[0]).stem + (
        f" and {len(arguments.input) - 1} more" if arguments.input[1:] else ""
    )
    return ExactMatch(name + (" (blind)" if arguments.shuffle_images else ""), questions, unread)


def measure(
    exam: "Exam", generator: "Generator", sweep: Sequence[Decoding], heading: str = ""
) -> Iterator[Result]:
    """Prints each result as it comes."""
    for index, result in enumerate(exam.evaluate(generator, sweep)):
        if index == 0:
            log.info("%s", f"{heading}\n{HEADING}".lstrip())
        log.info("%s", table_line(result))
        yield result


def write_json(path: Path, figures: Any) -> None:
    try:
        write_atomically(path, json.dumps(figures, indent=1) + "\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
