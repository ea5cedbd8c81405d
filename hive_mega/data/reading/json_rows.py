"""The rows of a JSON array or of JSON Lines, left as text for the workers to parse."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from decimal import Decimal
from typing import Any, NamedTuple, TextIO

from hive_mega.data.encoding.faults import MAX_RECORD_BYTES, OVERSIZED, BadRecord, Reason

BLOCK = 2**20  # Characters.
SPACE = re.compile(r"[ \t\r\n]*")

Rows = Iterator[tuple[int, Any]]


class JsonText(NamedTuple):
    text: str | bytes

    def parse(self) -> Any:
        try:
            return _DECODER.decode(self.text if isinstance(self.text, str) else self.text.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise BadRecord(Reason.BROKEN_JSON, str(error)) from None


def json_rows(open_text: Callable[[], AbstractContextManager[TextIO]]) -> Rows:
    """Whichever the content is."""
    with open_text() as file:
        start = file.read(BLOCK).lstrip()
    first_line, _, rest = start.partition("\n")
    first = _parsed_or_none(first_line)
    is_line = first is not None and bool(rest.strip() or _is_turns(first))
    with open_text() as file:
        if start.startswith("[") and not is_line:
            yield from _array_rows(file)
            return
        if not is_line and _parsed_or_none(whole := file.read(MAX_RECORD_BYTES)) is not None:
            yield 1, JsonText(whole)
            return
    with open_text() as file:
        yield from _line_rows(file)


def _line_rows(file: TextIO) -> Rows:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES), ""), 1):
        if len(line) == MAX_RECORD_BYTES:
            while line and not line.endswith("\n"):
                line = file.readline(MAX_RECORD_BYTES)
            yield number, BadRecord(Reason.TOO_LARGE, OVERSIZED)
        elif not line.isspace():
            yield number, JsonText(line.removeprefix("\N{BYTE ORDER MARK}"))  # Where files were joined.


def _array_rows(file: TextIO) -> Rows:
    """A fault ends the file: in an array, nothing tells where the next row starts."""
    text, decode = file.read(BLOCK).lstrip(), json.JSONDecoder().raw_decode
    position, number = 1, 1
    while True:
        try:
            start = _skip_space(text, position)
            if number == 1 and text[start] == "]":
                return
            end = decode(text, start)[1]
            after = _skip_space(text, end)
            if text[after] not in ",]":
                raise ValueError("Expecting ',' or ']'")
        except (ValueError, IndexError, RecursionError) as error:  # Or the row goes on in the next block.
            text, position = text[position:], 0
            if len(text) < MAX_RECORD_BYTES and (more := file.read(max(BLOCK, len(text)))):
                text += more
                continue
            cause = "the file ends" if isinstance(error, IndexError) else getattr(error, "msg", error)
            limit = f", or it is too large: {OVERSIZED}" if len(text) >= MAX_RECORD_BYTES else ""
            raise ValueError(f"broken JSON at row {number} ({cause}){limit}") from None
        yield number, JsonText(text[start:end])
        position, number = after + 1, number + 1
        if text[after] == "]":
            if (text[position:] + file.read(BLOCK)).strip():
                raise ValueError(f"broken JSON: more follows the array's {number - 1} rows")
            return


def _skip_space(text: str, position: int) -> int:
    space = SPACE.match(text, position)
    return space.end() if space else position


def _parsed_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not first.keys().isdisjoint(("role", "from"))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        for name in (name for name, value in pairs if mapping[name] != value):
            raise ValueError(f"the field '{name}' is there twice")
    return mapping


# Decimal keeps a numeric answer as it was written: 2.50, not 2.5.
_DECODER = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_without_repeats)
