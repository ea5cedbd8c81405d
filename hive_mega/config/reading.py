"""Settings as a user writes them, in a YAML file, as KEY=VALUE words or in Python, to values by dotted key.

Scalars stay text for pydantic to convert: YAML would turn a folder named 010 into the number 8.
"""

import difflib
import os
from collections.abc import Iterable, Mapping
from numbers import Number
from pathlib import Path
from typing import Any

import yaml

from hive_mega.errors import UserError

NULL, MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


def read_settings_file(file: Path) -> dict[str, Any]:
    try:
        root = yaml.compose(file.read_bytes(), yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise UserError(f"{file} must hold settings as 'key: value' lines")
        return _settings_in(root, "") if root else {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"cannot read {file}: {' '.join(str(error).split())}") from None


def parse_override(text: str) -> dict[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"'{text}' is not of the form KEY=VALUE")
    return read_mapping({key: value})


def read_mapping(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested or dotted. A text means what it would on the command line."""
    if not isinstance(settings, Mapping):
        raise UserError(f"settings={settings!r} must be a dict, such as {{'train.steps': 3}}")
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            value = [item.strip() for item in value[1:-1].split(",")] if value[1:-1].strip() else []
        elif isinstance(value, str) and value == "null":
            value = None
        found = read_mapping(value, f"{key}.") if isinstance(value, Mapping) else {key: as_text(value)}
        if twice := flat.keys() & found.keys():
            raise UserError(f"{min(twice)} is given twice; keep one")
        flat |= found
    return flat


def as_text(value: Any) -> Any:
    """So that True is no count of steps, and numpy's float32 0.1 is 0.1."""
    if isinstance(value, os.PathLike | type):  # A class is a rule.
        return value.__name__ if isinstance(value, type) else os.fspath(value)
    if hasattr(value, "tolist") and not isinstance(value, Number):  # An array or a tensor.
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [as_text(item) for item in value]
    return str(value) if isinstance(value, Number) else value


def suggestion(word: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean '{near}'?" for near in difflib.get_close_matches(word, known, n=1))


def _settings_in(section: yaml.MappingNode, prefix: str) -> dict[str, Any]:
    own: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for name, node in section.value:
        key, line = f"{prefix}{name.value}", name.start_mark.line + 1
        if name.tag == MERGE and isinstance(node, yaml.MappingNode):
            merged |= _settings_in(node, prefix)
            continue
        is_section = isinstance(node, yaml.MappingNode)
        found = (_settings_in(node, f"{key}.") or {key: {}}) if is_section else {key: _value(node)}
        for each in dict.fromkeys([key, *found]):
            if each in lines:
                raise yaml.YAMLError(f"{each} is given twice, at lines {lines[each]} and {line}; keep one")
            lines[each] = line
        own |= found
    return merged | own


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_value(item) for item in node.value]
    return None if node.tag == NULL and node.value else node.value
