"""The one error that reaches users as a plain line instead of a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something the user can fix; the message says what and how."""


@contextmanager
def file_errors_explained(failure: str | None = None) -> Iterator[None]:
    """A file that the system will not open is the user's to fix, wherever it is met."""
    try:
        yield
    except OSError as error:
        if not failure and error.filename is None:
            raise
        raise UserError(f"{failure or f'cannot use {error.filename}'}: {error.strerror}") from None


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
