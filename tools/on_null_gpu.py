"""Run a command on the null GPU, which checks its CUDA code but computes nothing: every loss is 0."""

import argparse
import os
import sys

from hive_mega.errors import UserError
from null_gpu.environment import environment, one_rank_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, help="run as the first rank of so many, without the others")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("name a command, such as: python pretrain/run_stage3.py ...")
    try:
        variables = environment() | ({} if arguments.gpus is None else one_rank_of(arguments.gpus))
        os.execvpe(arguments.command[0], arguments.command, os.environ | variables)
    except (UserError, FileNotFoundError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
