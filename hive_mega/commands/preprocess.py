"""Turn conversations and their images into a data set for training."""

import argparse
from functools import partial

from hive_mega.commands.arguments import add_reading_options, add_recipe_arguments, options_for, read_request
from hive_mega.commands.parsing import add_options
from hive_mega.config.options import PreprocessingOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    add_reading_options(parser, partial(parser.add_argument, required=True))
    names = ("output", "tokenizer", "valid_share", "shard_mib", "seed", "workers", "preview")
    add_options(parser, PreprocessingOptions, *names)
    add_options(parser.add_mutually_exclusive_group(), PreprocessingOptions, "task", "merge")


def run(arguments: argparse.Namespace) -> None:
    options = PreprocessingOptions.checked(**options_for(PreprocessingOptions, arguments))
    from hive_mega.api.preprocessing import preprocess_stage

    preprocess_stage(read_request(arguments), options, print)
