"""Turn conversations and their images into a data set for training."""

import argparse
from functools import partial

from hive_mega.api.preprocessing import PreprocessingOptions, preprocess
from hive_mega.commands.reading import add_reading_options, options_for
from hive_mega.commands.recipe import add_recipe_arguments, read_request
from hive_mega.paths import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    add = parser.add_argument
    add_reading_options(parser, partial(add, required=True), add)
    add("--output", type=local_path, required=True, metavar="DATA", help="the folder to make")
    add("--tokenizer", metavar="PATH", help="a file, a folder, a hub name, a model or a data set")
    add("--valid-share", type=float, metavar="SHARE", help="hold this share out as DATA/valid")
    add("--shard-mib", type=float, metavar="MIB", help="size of a shard (default: 64)")
    add("--seed", type=int, help="seed of the shuffle and the split (default: 0)")
    add("--workers", type=int, help="processes (default: one per core)")
    add("--preview", type=local_path, metavar="FILE.png", help="draw a few samples as the model sees them")
    split = parser.add_mutually_exclusive_group()
    split.add_argument("--task", metavar="K/N", help="encode only part K of N, counted from 0")
    split.add_argument("--merge", type=int, metavar="N", help="make the data set once all N parts are done")


def run(arguments: argparse.Namespace) -> None:
    options = PreprocessingOptions.checked(**options_for(PreprocessingOptions, arguments))
    preprocess(read_request(arguments), options, print)
