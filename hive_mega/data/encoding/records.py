"""What a row comes to, whatever its layout: a conversation with its images, or a plain document."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hive_mega.data.encoding.faults import BadRecord, Reason

PLACEHOLDER = "<image>"
SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
ROLES = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "huginn"), ASSISTANT),
}
Turn = Mapping[str, Any]  # As in transformers: a role, and content that is text or a list of parts.


class Message(NamedTuple):
    role: str
    text: str


class Record(NamedTuple):
    """A conversation with one placeholder for each of its images."""

    messages: list[Message]
    images: list[Path | bytes]
    muted: frozenset[int] = frozenset()  # The places of answers that are only context.
    unused: tuple[str, ...] = ()  # The row's fields that went into none of it.


class Document(NamedTuple):
    text: str
    ends: bool = True  # Or else the next row goes on with it.
    is_file: bool = False
    unused: tuple[str, ...] = ()


class Tokens(NamedTuple):
    ids: np.ndarray
    supervised: np.ndarray


def make_message(role: Any, text: Any) -> Message:
    known = ROLES.get(str(role).strip().lower())
    if known is None:
        raise BadRecord(Reason.MALFORMED, f"unknown role {role!r}")
    return Message(known, as_text(text))


def count_placeholders(messages: Sequence[Message]) -> int:
    return sum(text.count(PLACEHOLDER) for role, text in messages if role != ASSISTANT)


def put_placeholders_first(messages: Sequence[Message], count: int) -> list[Message]:
    placed = list(messages)
    if count > 0:
        first = next((i for i, (role, _) in enumerate(placed) if role == USER), None)
        if first is None:
            raise BadRecord(Reason.PLACEHOLDERS, "there is no user turn for the image")
        placed[first] = Message(USER, f"{PLACEHOLDER}\n" * count + placed[first].text)
    return placed


def place_images(messages: Sequence[Message], images: int) -> list[Message]:
    """Give every image its placeholder, spelled one way whether it came before, after or not at all."""
    if images and any(PLACEHOLDER in text for role, text in messages if role == ASSISTANT):
        raise BadRecord(Reason.PLACEHOLDERS, "an answer holds an image")
    found = count_placeholders(messages)
    if found not in (0, images):
        raise BadRecord(Reason.PLACEHOLDERS, f"{found} placeholders, {images} images")
    return [
        Message(role, text if role == ASSISTANT else _lead_with_images(text))
        for role, text in put_placeholders_first(messages, images - found)
    ]


def _lead_with_images(text: str) -> str:
    """Images that all precede or all follow the words go first; those among the words stay."""
    *before, last = (part.strip() for part in text.split(PLACEHOLDER))
    if not before or any(before[1:]) or (before[0] and last):
        return text.strip()
    return (f"{PLACEHOLDER}\n" * len(before) + before[0] + last).strip()


def as_text(value: Any, keep_spaces: bool = False) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float | Decimal):
        raise BadRecord(Reason.MALFORMED, f"a {type(value).__name__} stands in place of text")
    text = str(value) if keep_spaces else str(value).strip()
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRecord(Reason.MALFORMED, "the text is not valid UTF-8") from None
    return text
