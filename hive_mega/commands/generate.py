"""Answer a question about images, hold a conversation, or answer a file of prompts."""

import argparse

from hive_mega.commands.arguments import (
    MODEL_HELP,
    add_early_exit,
    add_model_options,
    add_reading_options,
    options_for,
)
from hive_mega.commands.parsing import add_options
from hive_mega.config.options import ModelOptions, ReadingOptions
from hive_mega.errors import UserError
from hive_mega.generate.decoding import Decoding
from hive_mega.paths import local_path

SETTINGS = ("depth", "max_new_tokens", "temperature", "top_k", "top_p", "wavefront")
ONLY_WITH_INPUT = ("output", "batch_size", *ReadingOptions.model_fields)
NOT_WITH_INPUT = ("prompt", "chat", "image", "show_depth")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--prompt", action="append", metavar="TEXT", help="repeat it for follow-up questions")
    add("--chat", action="store_true", help="go on with what you type")
    add("--image", action="append", metavar="FILE", help="repeatable; <image> in a prompt places it")
    add("--system", metavar="TEXT", help="a system prompt")
    add_options(parser, Decoding, *SETTINGS)
    add_early_exit(parser)
    add("--show-depth", action="store_true", help="print the iterations behind each answer")
    group = parser.add_argument_group("a file of prompts")
    add_reading_options(group, group.add_argument)
    group.add_argument("--output", type=local_path, metavar="FILE.jsonl", help="the same command resumes it")
    add_options(group, ModelOptions, "batch_size")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    settings = {name: getattr(arguments, name) for name in (*SETTINGS, "seed")}
    decoding = Decoding.checked(**settings, exit_threshold=arguments.early_exit)
    options = ModelOptions.checked(**{name: getattr(arguments, name) for name in ModelOptions.model_fields})
    if not (arguments.input or arguments.prompt or arguments.chat):
        raise UserError("generate needs a --prompt, --chat or --input")
    for name in NOT_WITH_INPUT if arguments.input else ONLY_WITH_INPUT:
        if (value := getattr(arguments, name)) is not None and value is not False:
            raise UserError(
                f"--{name.replace('_', '-')} works only {'without' if arguments.input else 'with'} --input"
            )
    (_answer_file if arguments.input else _converse)(arguments, decoding, options)


def _answer_file(arguments: argparse.Namespace, decoding: Decoding, options: ModelOptions) -> None:
    if not arguments.output:
        raise UserError("--input needs an --output for the answers")
    from hive_mega.api.exams import open_prompts
    from hive_mega.eval.answer_file import answer_into
    from hive_mega.eval.ranks import join_ranks
    from hive_mega.generate.generator import Generator

    join_ranks()
    reading = ReadingOptions.checked(**options_for(ReadingOptions, arguments))
    prompts = open_prompts(reading, arguments.system, arguments.output)
    generator = Generator.with_options(arguments.model, options)
    answer_into(arguments.output, prompts, generator, decoding, reading.max_skipped)


def _converse(arguments: argparse.Namespace, decoding: Decoding, options: ModelOptions) -> None:
    from hive_mega.data.encoding.records import PLACEHOLDER

    prompts, images = arguments.prompt or [], arguments.image or []
    counts = [prompt.count(PLACEHOLDER) for prompt in prompts]
    if sum(counts) > len(images):
        raise UserError(f"the prompts have {sum(counts)} {PLACEHOLDER} tags for {len(images)} images")
    from hive_mega.generate.chat import Chat
    from hive_mega.generate.generator import Generator

    generator = Generator.with_options(arguments.model, options)
    chat = Chat(generator, decoding, arguments.system, arguments.show_depth)
    if counts:  # Those without a place go first.
        counts[0] += len(images) - sum(counts)
    for prompt, count in zip(prompts, counts, strict=True):
        chat.say(prompt, images[:count])
        images = images[count:]
    if arguments.chat:
        for image in images:
            chat.attach(image)
        chat.listen()
