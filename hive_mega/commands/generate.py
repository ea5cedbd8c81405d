"""Answer a question about images, or hold a conversation."""

import argparse
from statistics import fmean

from hive_mega.commands.arguments import MODEL_HELP, add_early_exit, add_model_options
from hive_mega.commands.parsing import add_options
from hive_mega.errors import UserError
from hive_mega.generate.decoding import Decoding

SETTINGS = ("depth", "max_new_tokens", "temperature", "top_k", "top_p", "wavefront")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--prompt", action="append", required=True, metavar="TEXT", help="repeat it for follow-up questions")
    add("--image", action="append", metavar="FILE", help="repeatable; <image> in a prompt places it")
    add("--system", metavar="TEXT", help="a system prompt")
    add_options(parser, Decoding, *SETTINGS)
    add_early_exit(parser)
    add("--show-depth", action="store_true", help="print the iterations behind each answer")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    settings = {name: getattr(arguments, name) for name in (*SETTINGS, "seed")}
    decoding = Decoding.checked(**settings, exit_threshold=arguments.early_exit)
    from hive_mega.data.encoding.records import ASSISTANT, PLACEHOLDER, SYSTEM, USER

    images = arguments.image or []
    to_place = sum(prompt.count(PLACEHOLDER) for prompt in arguments.prompt)
    if to_place > len(images):
        raise UserError(f"the prompts have {to_place} {PLACEHOLDER} tags for {len(images)} images")
    from hive_mega.generate.generator import Generator

    options = {name: getattr(arguments, name) for name in ("precision", "device", "max_tiles")}
    generator = Generator.from_pretrained(arguments.model, compiled=arguments.compile, **options)
    turns = [(SYSTEM, arguments.system)] if arguments.system else []
    for prompt in arguments.prompt:
        turns.append((USER, prompt))
        to_place -= prompt.count(PLACEHOLDER)
        shown = ""
        for answer in generator.growing(generator.encode(turns, images[: len(images) - to_place]), decoding):
            print(answer.text[len(shown) :], end="", flush=True)
            shown = answer.text
        print()
        if arguments.show_depth:
            print(f"[{answer.depths[0]} iterations for the prompt, {fmean(answer.depths):.1f} a token]")
        turns.append((ASSISTANT, shown))
