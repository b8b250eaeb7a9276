"""Errors that say which file they are about."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add `path` to an `OSError` that names no file, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.filename or str(path.parent) in str(error):
            raise
        if error.errno:
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise OSError(f"{error}: '{path}'") from error
