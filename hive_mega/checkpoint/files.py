"""The files of a model's folder, local or on the hub. Only JSON and safetensors are read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from pydantic import ValidationError

from hive_mega.config.loading import describe_fault
from hive_mega.console import BarIfSlow
from hive_mega.errors import UserError, first_line
from hive_mega.model.weights import Weights, open_safetensors
from hive_mega.paths import expanded

IMAGE_SETTINGS = "preprocessor_config.json"
SETTINGS_FILES = ["*.json", "*.jinja", "tokenizer.model"]
WEIGHT_INDEX = "model.safetensors.index.json"


@contextmanager
def faults_named(source: str | Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}") from None
    except ValidationError as error:
        fault = describe_fault(error.errors()[0])
        raise UserError(f"{source} has a missing or impossible setting: {fault}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{source} has a missing or impossible setting: {error}") from None


def fetch(source: str | Path, with_weights: bool = True, subfolder: str = "", **hub_options: Any) -> Path:
    """A local folder as it is; a hub name, downloaded or from the hub's cache."""
    if Path(source := expanded(source)).is_dir():
        return Path(source, subfolder)
    try:
        files = [str(Path(subfolder, name)) for name in SETTINGS_FILES + ["*.safetensors"] * with_weights]
        hub_options |= {"allow_patterns": files, "ignore_patterns": str(Path(subfolder, "*/*"))}
        return Path(snapshot_download(source, tqdm_class=BarIfSlow, **hub_options), subfolder)
    except HFValidationError:
        raise UserError(f"{source}: no such folder") from None
    except OSError as error:
        raise UserError(
            f"{source} is no folder, and the Hugging Face hub did not serve it: {first_line(error)}"
        ) from None


def read_settings(folder: Path, name: str = "config.json") -> dict[str, Any]:
    try:
        return json.loads((folder / name).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} holds no readable {name} ({error})") from None


def read_tensors(folder: Path) -> Weights:
    """A folder may hold other weights beside its own, such as an average or a copy in another format."""
    files = sorted(folder.glob("*.safetensors"))
    index = read_settings(folder, WEIGHT_INDEX) if (folder / WEIGHT_INDEX).exists() else {}
    listed = [file for file in files if file.name in index.get("weight_map", {}).values()]
    files = listed or [file for file in files if file.name == "model.safetensors"] or files
    if not files:
        raise UserError(f"{folder} has no .safetensors weights; pickled ones are never loaded")
    return open_safetensors(files)
