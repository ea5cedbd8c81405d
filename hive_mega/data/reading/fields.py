"""A row's fields by name, and the user's own names for them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from hive_mega.data.encoding.faults import BadRecord
from hive_mega.errors import UserError

ROLES = ("question", "answer", "image", "system", "conversation", "text", "ignore")
COLUMNS_HINT = "--columns question=FIELD answer=FIELD image=FIELD system=FIELD, or text=FIELD for plain text"


@dataclass(frozen=True)
class Columns:
    """`--columns`: the user's own names for a row's fields. Several for one role are joined."""

    pairs: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        pairs = []
        for pair in (pair for word in words for pair in re.split(r",(?=\s*\w+=)", word)):
            role, _, name = (part.strip() for part in pair.partition("="))
            if role not in ROLES or not name:
                raise UserError(f"--columns {pair} must be ROLE=FIELD, with a role of {', '.join(ROLES)}")
            pairs.append((role, name.lower()))
        return cls(tuple(pairs))

    def of(self, role: str) -> list[str]:
        return [name for each, name in self.pairs if each == role]

    def ignoring(self, name: str) -> Self:
        return replace(self, pairs=(*self.pairs, ("ignore", name)))


class Fields:
    """Those of a row or a turn that have not been taken yet. Names count in any case."""

    def __init__(self, mapping: Mapping[Any, Any], ignored: Sequence[str] = ()) -> None:
        self.names = [str(name).strip().lower() for name in mapping]
        self._left: dict[str, Any] = {}
        for name, value in zip(self.names, mapping.values(), strict=True):
            if name not in ignored and not is_absent(value):
                self._left[f"{name} (again)" if name in self._left else name] = value

    def __iter__(self) -> Iterator[str]:
        return iter([*self._left])

    def peek(self, *names: str) -> Any:
        return next(map(self._left.get, filter(self._left.__contains__, names)), None)

    def take(self, *names: str) -> Any:
        """The first that has a value, or None."""
        return next(map(self._left.pop, filter(self._left.__contains__, names)), None)

    def take_first(self, names: Sequence[str]) -> list[Any]:
        """As a list, empty if there is none."""
        return [] if (value := self.take(*names)) is None else [value]

    def take_all(self, names: Sequence[str]) -> list[Any]:
        return [self._left.pop(name) for name in names if name in self._left]

    def has(self, names: Sequence[str]) -> bool:
        """Whether the row has one of them, even empty or taken."""
        return not set(self.names).isdisjoint(names)


def unsupported(name: str, why: str) -> BadRecord:
    return BadRecord(f"unsupported field '{name[:40]}'", f"{why}; --columns ignore={name} drops the field")


def is_absent(value: Any) -> bool:
    """Tables give every row every column, so an empty value counts as absent, and so does NaN."""
    if isinstance(value, dict):
        return all(map(is_absent, value.values()))
    return value is None or value in ("", [], b"") or value != value


def as_switch(value: Any) -> bool | None:
    """None unless it plainly says yes or no."""
    text = str(value).strip().lower()
    return True if text in ("true", "1", "1.0") else False if text in ("false", "0", "0.0") else None
