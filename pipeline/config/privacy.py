"""Errors that would name a user.

What a run or a refresh raises is stored by Prefect and sent in alerts, where `recause forget` cannot reach it. So only
`recause check` and `recause init`, whose messages go no further than the terminal, may name a user or quote a row.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.config.errors import InputError


class PrivateError(InputError):
    """A mistake whose message names no user and says how to find out more. `in_full` is the message that does."""

    def __init__(self, message: str, *, in_full: str = "") -> None:
        # Prefect logs an error's `repr`, which shows all that is passed on here.
        super().__init__(message)
        self.in_full = in_full


@contextmanager
def errors_in_full() -> Iterator[None]:
    """Let an error that leaves the block name users."""
    try:
        yield
    except PrivateError as error:
        raise InputError(error.in_full) from None
