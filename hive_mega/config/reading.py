"""Settings as a user writes them, in a YAML file or as KEY=VALUE words, to values by dotted key.

Scalars stay text for pydantic to convert: YAML would turn a folder named 010 into the number 8.
"""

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
    if value.startswith("[") and value.endswith("]"):
        items = value[1:-1].strip()
        return {key: [item.strip() for item in items.split(",")] if items else []}
    return {key: None if value == "null" else value}


def _settings_in(section: yaml.MappingNode, prefix: str) -> dict[str, Any]:
    own: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for name, node in section.value:
        key, line = f"{prefix}{name.value}", name.start_mark.line + 1
        if name.tag == MERGE and isinstance(node, yaml.MappingNode):
            merged |= _settings_in(node, prefix)
            continue
        found = _settings_in(node, f"{key}.") if isinstance(node, yaml.MappingNode) else {key: _value(node)}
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
