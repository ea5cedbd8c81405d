"""Download the models and the tokenizer that a stage names, for compute nodes without internet."""

import argparse
from collections.abc import Callable

from hive_mega.commands.arguments import add_recipe_arguments, read_request
from hive_mega.config import REQUIRED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    config = read_request(arguments).outline()
    from hive_mega.checkpoint.pretrained import open_pretrained
    from hive_mega.checkpoint.pretrained_encoder import encoder_settings
    from hive_mega.data.encoding.tokenizer import Tokenizer

    # Each is opened as training will open it, so an incomplete or unsuitable one shows now.
    sources: dict[str, tuple[str | None, Callable[[str], object]]] = {
        "data.tokenizer": (config.data.tokenizer, Tokenizer.load),
        "model.vision_init": (config.model.vision_init, encoder_settings),
        "model.init": (config.model.init, open_pretrained),
    }
    for key, (name, open_source) in sources.items():
        if name and name != REQUIRED:
            open_source(name)
            print(f"{key}: {name} is ready")
    print("nothing else needs the internet; set HF_HUB_OFFLINE=1 on the compute nodes")
