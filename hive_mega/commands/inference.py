"""The options that the commands which run a trained model share."""

import argparse
from typing import TYPE_CHECKING

from hive_mega.generate.decoding import EXIT_THRESHOLD

if TYPE_CHECKING:
    from hive_mega.generate.generator import Generator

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


def open_generator(model: str, arguments: argparse.Namespace) -> "Generator":
    from hive_mega.generate.generator import Generator

    return Generator.from_pretrained(
        model,
        precision=arguments.precision,
        device=arguments.device,
        compiled=arguments.compile,
        max_tiles=arguments.max_tiles,
        batch_size=getattr(arguments, "batch_size", None),
    )
