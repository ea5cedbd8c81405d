"""Write a model as a Hugging Face style folder, without its optimizer state."""

import argparse

from hive_mega.commands.arguments import MODEL_HELP
from hive_mega.paths import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--output", type=local_path, required=True, metavar="DIR", help="the folder to make")
    add("--precision", choices=("fp32", "bf16"), default="fp32", help="default: fp32, which loses nothing")
    add("--backbone", action="store_true", help="only the language model; Huginn's gets its own names")


def run(arguments: argparse.Namespace) -> None:
    from hive_mega.checkpoint.export import export_model
    from hive_mega.kernels.resident import storage_dtype

    export_model(arguments.model, arguments.output, storage_dtype(arguments.precision), arguments.backbone)
    print(f"wrote {arguments.output}")
