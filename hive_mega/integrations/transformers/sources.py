"""The folder that a `from_pretrained` call names, and its image settings."""

from pathlib import Path
from typing import Any

from hive_mega.checkpoint.files import IMAGE_SETTINGS, faults_named, fetch, read_settings
from hive_mega.data.encoding.sample import Encoding

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def locate(source: str | Path, options: dict[str, Any]) -> Path:
    """Takes the hub's options out of `options`, and downloads no weights."""
    hub_options = {name: value for name in HUB_OPTIONS if (value := options.pop(name, None)) is not None}
    return fetch(source, with_weights=False, **hub_options)


def read_encoding(folder: Path) -> Encoding:
    stored = read_settings(folder, IMAGE_SETTINGS)
    with faults_named(folder):
        return Encoding(**{name: value for name, value in stored.items() if name != "processor_class"})


def find_encoding(folder: Path) -> Encoding | None:
    """A tokenizer that was saved alone has none."""
    return read_encoding(folder) if (folder / IMAGE_SETTINGS).exists() else None
