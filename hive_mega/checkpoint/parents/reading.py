"""A parent's setting or weight that would go unused here is refused by its name."""

from collections.abc import Iterable, Mapping
from typing import Any

from hive_mega.errors import UserError


def require(settings: Mapping[str, Any], supported: Mapping[str, Any], prefix: str = "") -> None:
    """Each of these settings, if it is there and not null, must have that value, or one of that tuple's."""
    for key, allowed in supported.items():
        values = allowed if isinstance(allowed, tuple) else (allowed,)
        if settings.get(key) not in (None, *values):
            only = " or ".join(str(value) for value in values if value is not None)
            raise UserError(
                f"its {prefix}{key}={settings[key]} is not implemented" + (f", only {only}" if only else "")
            )


def refuse_unused(names: Iterable[str]) -> None:
    if unused := sorted(names):
        raise UserError(f"it stores weights that its settings have no use for: {', '.join(unused[:3])}")
