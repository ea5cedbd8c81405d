"""The options that the commands which run a trained model share."""

import argparse

from hive_mega.api.exams import LOG_DIR
from hive_mega.commands.reading import add_reading_options
from hive_mega.eval.paper import SUITE
from hive_mega.generate.decoding import EXIT_THRESHOLD
from hive_mega.paths import local_path

MODEL_HELP = "a run, a checkpoint, an export, or a Huginn folder or hub name"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return int(text)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running the model").add_argument
    add("--precision", choices=("fp32", "bf16", "fp8"), help="default: bf16 on a GPU, fp32 on a CPU")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--compile", action="store_true", help="compile the blocks: a slower start, then faster")
    add("--max-tiles", type=positive, metavar="N", help="tiles for a prompt's images (default: as trained)")
    add("--seed", type=int, default=0, help="of the initial states and of sampling (default: 0)")


def add_early_exit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--early-exit",
        nargs="?",
        type=float,
        const=EXIT_THRESHOLD,
        metavar="THRESHOLD",
        help=f"leave the loop once norm_diff is below the threshold (default: {EXIT_THRESHOLD})",
    )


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
