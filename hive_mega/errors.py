"""The one error that reaches users as a plain line instead of a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something the user can fix; the message says what and how."""


@contextmanager
def file_errors_explained() -> Iterator[None]:
    """A file that the system will not open is the user's to fix, wherever it is met."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise UserError(f"cannot use {error.filename}: {error.strerror}") from None
