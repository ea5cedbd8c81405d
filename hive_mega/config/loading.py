"""From a recipe, a YAML file and KEY=VALUE overrides to one `Config`."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from hive_mega.config.training import Config
from hive_mega.errors import UserError

RECIPES = ("tiny", "small", "paper")
STAGES = (1, 2, 3)
REQUIRED = "???"  # In a recipe: a value that only the user can give.


def load_config(
    recipe: str,
    stage: int,
    file: Path | None = None,
    overrides: Sequence[str] = (),
    inherited: Mapping[str, Any] | None = None,
) -> Config:
    """Resolve a stage's settings. What pretrained weights dictate beats the recipe; the user beats both."""
    shipped = yaml.safe_load(resources.files("hive_mega").joinpath(f"recipes/{recipe}.yaml").read_bytes())
    stages = shipped.pop("stages")
    chosen = [_read_yaml(file) if file else {}, *map(_parse_override, overrides)]
    layers = [shipped, stages[stage], inherited or {}, *chosen]
    values = {key: value for layer in layers for key, value in flatten(layer).items()}
    _refuse_unknown(values)
    try:
        return Config.model_validate(_nest(values))
    except ValidationError as error:
        raise UserError(_describe(error)) from None


def fields(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, by its dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        flat |= flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
    return flat


def describe_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Empty if every key of `old` has the same value in `new`."""
    return "; ".join(
        f"{key} is {value}, not {new.get(key)}" for key, value in old.items() if new.get(key) != value
    )


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *path, name = key.split(".")
        reduce(lambda node, part: node.setdefault(part, {}), path, tree)[name] = value
    return tree


def _read_yaml(file: Path) -> Mapping[str, Any]:
    try:
        tree = yaml.safe_load(file.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"cannot read {file}: {' '.join(str(error).split())}") from None
    if not isinstance(tree, Mapping):
        raise UserError(f"{file} must hold settings as 'key: value' lines")
    return tree


def _parse_override(text: str) -> dict[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"'{text}' is not of the form KEY=VALUE")
    # Scalars stay text for pydantic to convert: YAML would turn a folder named 010 into the number 8.
    if value.startswith("[") and value.endswith("]"):
        return {key: [item.strip() for item in value[1:-1].split(",") if item.strip()]}
    return {key: None if value == "null" else value}


def _refuse_unknown(values: Mapping[str, Any]) -> None:
    known = dict(fields())
    for key in values:
        if key not in known:
            nearest = difflib.get_close_matches(key, known, n=1)
            raise UserError(
                f"unknown setting '{key}'" + (f"; did you mean '{nearest[0]}'?" if nearest else "")
            )


def _describe(error: ValidationError) -> str:
    first = error.errors()[0]
    key = ".".join(part for part in first["loc"] if isinstance(part, str))
    message = first["msg"].removeprefix("Value error, ")
    if isinstance(first["input"], Mapping):
        return f"{key}: {message}" if key else message
    return f"{key}={first['input']}: {message[0].lower()}{message[1:]}"
