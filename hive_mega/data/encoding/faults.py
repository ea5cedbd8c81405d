"""Why a row cannot be used, and the limits past which it is not even tried."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

from hive_mega.errors import UserError

MAX_RECORD_BYTES = 64 * 2**20
MAX_TEXT_CHARACTERS = 1_000_000
MAX_PIXELS = 80_000_000
MAX_SKIPPED = 0.2
OVERSIZED = f"the limit is {MAX_RECORD_BYTES:,} bytes a row"
LFS_START = b"version https://git-lfs"


class Reason(StrEnum):
    BROKEN_JSON = "broken JSON"
    NO_CONVERSATION = "no conversation"
    MALFORMED = "malformed record"
    TOO_LARGE = "record too large"
    NO_QUESTION = "no question"
    NO_ANSWER = "no answer"
    ANSWER_PAST_LIMIT = "no answer within max_tokens"
    PLACEHOLDERS = "placeholders do not match images"
    TEMPLATE = "refused by the chat template"
    MISSING_IMAGE = "missing image"
    BROKEN_IMAGE = "broken image"
    IMAGE_TOO_LARGE = "image too large"
    IMAGE_OUTSIDE = "image outside the image folder"
    IMAGE_URL = "image is a URL"


LIKELY_CAUSES: dict[str, str] = {
    Reason.BROKEN_JSON: "the input must be a JSON array or have one JSON object a line, in UTF-8",
    Reason.ANSWER_PAST_LIMIT: "raise data.max_tokens or lower data.max_tiles",
    Reason.PLACEHOLDERS: "rows must name their images in 'image', 'images' or --columns image=FIELD",
    Reason.MISSING_IMAGE: "--images must be the folder or zip file that the image paths start from",
    Reason.BROKEN_IMAGE: "the images may not be fully downloaded",
    Reason.IMAGE_OUTSIDE: "check --images, or pass --allow-outside-images if you trust the input",
    Reason.IMAGE_URL: "images are not downloaded, so fetch them and give their paths",
}


class BadRecord(Exception):
    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail[:600].encode(errors="backslashreplace").decode()

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


@contextmanager
def as_user_error() -> Iterator[None]:
    """A row can be skipped, and a prompt cannot."""
    try:
        yield
    except BadRecord as fault:
        raise UserError(str(fault)) from None


@dataclass(frozen=True)
class SkipLimit:
    """`--max-skipped`. Fewer skips than `fewest` say little about the rest, and pass unless it is given."""

    given: float | None
    fewest: int

    @property
    def share(self) -> float:
        return MAX_SKIPPED if self.given is None else self.given

    def is_exceeded(self, skipped: int, read: int, *, all_read: bool) -> bool:
        is_telling = skipped >= self.fewest or (all_read and self.given is not None)
        return is_telling and skipped > self.share * read

    def refusal(self, diagnosis: str) -> UserError:
        return UserError(f"{diagnosis}. To go on past {self.share:.0%} of bad rows, raise --max-skipped")
